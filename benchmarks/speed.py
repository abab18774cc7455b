"""The suites that time the standard networks: train, infer, avx2 and threads."""

import platform
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from tempfile import TemporaryDirectory

import cnn.training.profiling
from benchmarks.contenders import PEERS, TRAINING_PEERS, Case
from benchmarks.networks import NETWORKS
from benchmarks.report import Table, against, against_peers
from benchmarks.timing import Arena, settle

BATCH = 64
# How many times as fast as the fastest peer: training, inference at batch 1 and at batch 256.
TARGETS = {
    "minimal": (10, 2, 2),
    "classic": (5, 2, 2),
    "lenet5": (4, 2, 2),
    "mlp": (1.5, 1, 1),
    "wide": (1.7, 1, 1.2),
    "vgg": (1.7, 1, 1.2),
    "resnet8": (1.7, 1, 1.2),
    "mobile": (2.5, 1, 1.2),
}
THREAD_TARGETS = dict.fromkeys(("wide", "vgg", "resnet8", "mobile"), 1.7)
ONLY_AVX2 = {
    "CNN_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def lineup(options: Namespace, able: Sequence[str]) -> list[str]:
    """cnn and those of the chosen peers that are able to run this suite."""
    peers = [name for name in able if name in options.peers]
    if not peers:
        raise SystemExit(f"this suite needs one of these in --peers: {', '.join(able)}")
    return ["cnn", *peers]


def progress(names: Sequence[str]) -> Iterator[str]:
    for index, name in enumerate(names, 1):
        print(f"  {index}/{len(names)} {name}", file=sys.stderr)
        yield name


def _fma_peak() -> float:
    peak = cnn.training.profiling.fma_peak()
    settle()
    return peak


def train(options: Namespace) -> Iterator[Table]:
    names, times, peak = lineup(options, TRAINING_PEERS), {}, 0.0
    with Arena(options.threads, options.rounds) as arena:
        for network in progress(options.networks):
            times[network] = arena.compare(Case("train", NETWORKS[network], BATCH), names)
            peak = max(peak, arena.worker("cnn").submit(_fma_peak).result())
    note = f"ms; the FMA peak is {peak:.0f} GFLOP/s, and Winograd counts as direct convolution"
    table = Table("train", f"Training step, batch {BATCH} ({note})")
    for network, time in times.items():
        share = BATCH * NETWORKS[network].step_flops() / time["cnn"] / (1e9 * peak)
        row = against_peers(time, TARGETS[network][0])
        table.rows.append({"network": network, **row, "of peak": share})
    yield table


def infer(options: Namespace) -> Iterator[Table]:
    names = lineup(options, PEERS)
    with Arena(options.threads, options.rounds) as arena:
        for column, batch, seconds in (1, 1, 0.03), (2, 256, 0.06):
            table = Table(f"infer-{batch}", f"Inference, batch {batch} (ms)")
            for network in progress(options.networks):
                times = arena.compare(Case("infer", NETWORKS[network], batch), names, seconds)
                row = against_peers(times, TARGETS[network][column])
                table.rows.append({"network": network, **row})
            yield table


def avx2(options: Namespace) -> Iterator[Table]:
    if platform.machine() != "x86_64":
        print("  skipped: this is not an x86-64 machine", file=sys.stderr)
        return
    names = lineup(options, [name for name in TRAINING_PEERS if name.startswith("torch")])
    table = Table("avx2", f"Training step, batch {BATCH}, with everyone held to AVX2 (ms)")
    # torch.compile would reuse code that it cached for AVX-512, and compute nonsense with it.
    with (
        TemporaryDirectory() as cache,
        Arena(options.threads, options.rounds, TORCHINDUCTOR_CACHE_DIR=cache, **ONLY_AVX2) as arena,
    ):
        for network in progress(options.networks):
            times = arena.compare(Case("train", NETWORKS[network], BATCH), names)
            table.rows.append({"network": network, **against_peers(times, 1)})
    yield table


def threads(options: Namespace) -> Iterator[Table]:
    table = Table("threads", "cnn's training step, two threads against one (ms)")
    with Arena(2, options.rounds) as arena:
        for network in progress(options.networks):
            times = arena.compare(Case("train", NETWORKS[network], BATCH), ["cnn-1", "cnn"])
            one, two = 1e3 * times["cnn-1"], 1e3 * times["cnn"]
            row = against(one / two, THREAD_TARGETS.get(network, 1))
            table.rows.append({"network": network, **row, "one": one, "two": two})
    yield table
