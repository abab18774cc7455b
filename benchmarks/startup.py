"""What a large model costs before its first answer, and at image sizes that keep changing."""

import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import threads
from benchmarks.networks import LARGE, Array, well_known
from benchmarks.report import Row, Table, against_peers
from benchmarks.speed import chosen
from benchmarks.timing import alternate, export, megabytes, start_worker

SIDES = range(160, 256, 8)
RUNS = 3  # each needs fresh processes


def _image(side: int = 224) -> Array:
    return np.random.default_rng(0).random((1, 3, side, side), np.float32)


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _convert(name: str, path: str) -> float:
    import cnn
    from benchmarks import torch_networks

    module, start = torch_networks.build(name), time.perf_counter()
    model = cnn.from_torch(module, (3, 224, 224))
    seconds = time.perf_counter() - start
    model.save(path)
    return seconds


def _open(library: str, path: str) -> Callable[[Array], Any]:
    """Imports the library and reads the model, as a program that serves it would."""
    if library == "cnn":
        import cnn

        return cnn.load(path)
    if library == "ort":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads()
        session = onnxruntime.InferenceSession(path, options)
        return lambda x: session.run(None, {"x": x})
    import openvino

    model: Callable[[Array], Any] = openvino.Core().compile_model(path, "CPU")
    return model


def _first_answer(library: str, path: str) -> float:
    x = _image()
    return _seconds(lambda: _open(library, path)(x))


def _sizes(path: str) -> Row:
    """One size again and again, against all in turn."""
    model, images = _open("cnn", path), [_image(side) for side in SIDES]
    model(images[0])
    row: Row = {"MB, one size": megabytes()}
    first = [_seconds(partial(model, x)) for x in images][1:]
    in_turn = min(sum(_seconds(partial(model, x)) for x in images) for _ in range(RUNS))
    repeated = sum(min(_seconds(partial(model, x)) for _ in range(RUNS + 1)) for x in images)
    row |= {f"MB, {len(SIDES)} sizes": megabytes(), "ms, a new size": 1e3 * statistics.fmean(first)}
    return row | {"time in turn / time repeated": in_turn / repeated}


def startup(options: Namespace) -> Iterator[Table]:
    if sys.platform != "linux":
        print("  skipped: this suite reads Linux's /proc", file=sys.stderr)
        return
    from benchmarks.contenders.onnx_graph import exported

    def fresh(function: Callable[..., Any], *arguments: Any) -> Any:
        with start_worker(options.threads, {}) as worker:
            return worker.submit(function, *arguments).result()

    with tempfile.TemporaryDirectory() as folder, start_worker(options.threads, {}) as torch:
        for name in chosen(options, LARGE):
            ours, network = str(Path(folder, "model.safetensors")), well_known(224)[name]
            torch.submit(export, network).result()
            converting, onnx = torch.submit(_convert, name, ours).result(), str(exported(network))
            files = {"cnn": ours, "ort": onnx, "openvino": onnx}
            turns = {who: partial(fresh, _first_answer, who, path) for who, path in files.items()}
            row = {"network": name, **against_peers(alternate(turns, min(RUNS, options.rounds)))}
            row["cnn, from ONNX"] = 1e3 * fresh(_first_answer, "cnn", onnx)
            row["from_torch alone"] = 1e3 * converting
            yield Table("startup", "Import, load and the first answer at 224×224 (ms)", [row])
            title = f"Images of {SIDES[0]} to {SIDES[-1]} pixels a side, through one cnn model"
            yield Table("sizes", title, [{"network": name, **fresh(_sizes, ours)}])
