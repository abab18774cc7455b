"""Peak resident memory of whole processes, and how it and time grow. Linux only."""

import re
import resource
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from timeit import timeit

import numpy as np

from benchmarks.contenders import EAGER_PEERS, Case, with_cnn
from benchmarks.networks import NETWORKS
from benchmarks.report import Row, Table
from benchmarks.speed import BATCH, chosen, lineup
from benchmarks.timing import alternate, megabytes, prepare, run_round, start_worker, take_turn

FEW_IMAGES = 6_000
Cost = tuple[float, float]  # seconds and peak megabytes


def _trainee(name: str, network: str, batch: int, options: Namespace) -> ProcessPoolExecutor:
    """A process of its own, with the allocator as it comes, that has trained for a little."""
    worker = start_worker(options.threads, {})
    worker.submit(prepare, name, Case("train", NETWORKS[network], batch)).result()
    worker.submit(run_round, name, 0.2).result()
    return worker


def _peak(name: str, network: str, options: Namespace) -> float:
    with _trainee(name, network, BATCH, options) as worker:
        return worker.submit(megabytes).result()


def _batch_costs(network: str, options: Namespace) -> list[Cost]:
    with (
        _trainee("cnn", network, BATCH, options) as small,
        _trainee("cnn", network, 10 * BATCH, options) as large,
    ):
        workers = {"small": small, "large": large}
        turns = {size: partial(take_turn, worker, "cnn", 0.1) for size, worker in workers.items()}
        times = alternate(turns, options.rounds)
        return [(times[size], workers[size].submit(megabytes).result()) for size in workers]


def _fit_cost(count: int) -> Cost:
    rng = np.random.default_rng(0)
    images, labels = rng.integers(256, size=(count, 1, 28, 28), dtype=np.uint8), np.arange(count)
    trainer = with_cnn.trainer(NETWORKS["classic"])
    return timeit(lambda: trainer.fit(images, labels % 10, progress=False), number=1), megabytes()


def _growth(what: str, small: Cost, large: Cost) -> Row:
    time, peak = large[0] / small[0], large[1] / small[1]
    return {"ten times": what, "time": time, "memory": peak, "MB": large[1]}


def _default_run() -> Row:
    """Call this in a fresh process: a child's recorded peak is never below its parent's."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "cnn.train", "--out", out]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
            assert run.stderr is not None
            ends = (line for line in run.stderr if re.match(rb"epoch \S+ +loss", line))
            epochs = [megabytes("VmRSS", run.pid) for _ in ends]
    if run.returncode:
        raise SystemExit("python -m cnn.train failed: run it to see why")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    after = " ".join(f"{size:.1f}" for size in epochs)
    return {"process": "python -m cnn.train", "peak": peak, "after each epoch": after}


def memory(options: Namespace) -> Iterator[Table]:
    if sys.platform != "linux":
        print("  skipped: this suite reads Linux's /proc", file=sys.stderr)
        return
    names = lineup(options, EAGER_PEERS)
    peaks = Table("memory", f"Peak memory of a process that trains at batch {BATCH} (MB)")
    growth = Table("growth", "The factor by which cnn's time and peak memory grow (linear is 10)")
    for network in chosen(options, NETWORKS):
        sizes = {name: _peak(name, network, options) for name in names}
        ratio = min(sizes[name] for name in names[1:]) / sizes["cnn"]
        peaks.rows.append({"network": network, "ratio": ratio, **sizes})
        growth.rows.append(_growth(f"the batch, {network}", *_batch_costs(network, options)))
    yield peaks

    fits = []
    for count in FEW_IMAGES, 10 * FEW_IMAGES:
        with start_worker(options.threads, {}) as worker:
            fits.append(worker.submit(_fit_cost, count).result())
    growth.rows.append(_growth("the data, classic", *fits))
    yield growth

    with start_worker(options.threads, {}) as worker:
        row = worker.submit(_default_run).result()
    yield Table("default-run", "Memory of the default run (MB)", [row])
