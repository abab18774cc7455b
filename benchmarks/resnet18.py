"""ResNet-18 with its published weights: cnn and ONNX Runtime read the same ONNX file."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from benchmarks.contenders import Case
from benchmarks.networks import Network
from benchmarks.report import Table, against_peers
from benchmarks.speed import lineup
from benchmarks.timing import Arena

EXAMPLE = Path(__file__).parent.parent / "examples" / "resnet18.py"
SHAPES = Network(3, 224, 224).linear(1000)  # stands for the file's input and output


def resnet18(options: Namespace) -> Iterator[Table]:
    names = lineup(options, ("ort", "ort-1"))
    table = Table("resnet18", "ResNet-18 inference at 224×224 (ms)")
    with tempfile.TemporaryDirectory() as folder, Arena(options.threads, options.rounds) as arena:
        subprocess.run([sys.executable, EXAMPLE], cwd=folder, stdout=sys.stderr, check=True)
        for batch in (1, 16):
            case = Case("infer", SHAPES, batch, file=f"{folder}/resnet18.onnx")
            table.rows.append({"batch": batch, **against_peers(arena.compare(case, names, 0.5), 1)})
    yield table
