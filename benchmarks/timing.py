"""The method: one process a library, answers compared first, then medians over alternate rounds.

Separate processes keep one library's OpenMP runtime, allocator and floating-point mode away from
another's, and let each start with the thread count and instruction set under test.
"""

import importlib
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import CACHE, CONTENDERS, Call, Case
from benchmarks.networks import Array, Imported

TOLERANCE = 1e-3  # of the reference's largest value
BFLOAT16_TOLERANCE = 0.1  # through a deep network of random weights
CHECKED_STEPS = 3  # the second loss shows the gradients, the third the momentum
HOPELESS = 2.0  # a peer this many times slower than another sits out after two rounds

# By default glibc hands large blocks back to the system, and a library that allocates its
# activations on every call then pays for page faults. PyTorch's tuning guide advises against it.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
KEEP_COMPILED = {
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    "JAX_COMPILATION_CACHE_DIR": str(CACHE / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}

_calls: dict[str, Call] = {}  # in a worker process: what it has prepared, by contender


def prepare(name: str, case: Case) -> list[Array]:
    """Build a contender's call in this process, warm it up and return its answers."""
    contender = CONTENDERS[name]
    module = importlib.import_module(f"benchmarks.contenders.{contender.module}")
    _calls.pop(name, None)  # frees the last case's memory first
    call = _calls[name] = getattr(module, case.task)(case, **contender.options)
    if case.task == "train":
        # In a deep network of random weights, an update magnifies rounding past any tolerance.
        steps = 1 if isinstance(case.network, Imported) else CHECKED_STEPS
        return [np.array([call() for _ in range(steps)])]
    answers = [call()] if case.task == "infer" else call()
    return [np.asarray(answer).copy() for answer in answers]


def export(network: Imported) -> None:
    importlib.import_module("benchmarks.contenders.with_torch").export(network)


def run_round(name: str, seconds: float) -> float:
    """The median time of the prepared call, repeated for about `seconds`."""
    call, marks = _calls[name], [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    settle()
    times = np.diff(marks)
    return float(np.median(times[len(times) // 2 :]))  # the first half wakes threads and caches


def settle() -> None:
    """Pause until this process's threads stop spinning, so that they slow nobody else."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
    raise RuntimeError("a thread pool never stops spinning: unset OMP_WAIT_POLICY")


def megabytes(field: str = "VmHWM", process: int | str = "self") -> float:
    """A process's resident memory, by default this one's peak."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


class DisagreementError(RuntimeError):
    """Two contenders gave different answers."""


def check_agreement(answers: Mapping[str, Sequence[Array]]) -> None:
    """Raise unless everyone's arrays match those of the last contender in float32."""
    reference = [name for name in answers if not CONTENDERS[name].bfloat16][-1]
    for name in answers:
        tolerance = BFLOAT16_TOLERANCE if CONTENDERS[name].bfloat16 else TOLERANCE
        for actual, expected in zip(answers[name], answers[reference], strict=True):
            if actual.shape != expected.shape:
                raise RuntimeError(f"{name} gives {actual.shape}, {reference} {expected.shape}")
            error = np.abs(actual - expected).max() / np.abs(expected).max()
            if not error <= tolerance:
                raise DisagreementError(
                    f"{name} and {reference} differ by {error:.1e} of the largest"
                )


def alternate(
    turns: Mapping[str, Callable[[], float]], rounds: int, peers: Sequence[str] = ()
) -> dict[str, float]:
    """Each turn's median over the rounds. Of `peers`, the hopeless ones stop early."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    playing = list(turns)
    for played in range(1, rounds + 1):
        for name in playing:
            times[name].append(turns[name]())
        if played == 2 and peers:
            limit = HOPELESS * min(max(times[name]) for name in peers)
            playing = [name for name in playing if name not in peers or min(times[name]) < limit]
        playing = playing[1:] + playing[:1]
    return {name: statistics.median(values) for name, values in times.items()}


def start_worker(threads: int, environment: Mapping[str, str]) -> ProcessPoolExecutor:
    """A fresh Python process, started under `environment`."""
    saved = dict(os.environ)
    os.environ.update(environment, OMP_NUM_THREADS=str(threads), OPENBLAS_NUM_THREADS="1")
    try:
        worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        worker.submit(int)  # the process starts with its first job
    finally:
        os.environ.clear()
        os.environ.update(saved)
    return worker


def take_turn(worker: ProcessPoolExecutor, name: str, seconds: float) -> float:
    return worker.submit(run_round, name, seconds).result()


class HungError(RuntimeError):
    """A contender never gave its first answer."""


class Arena(ExitStack):
    """The contenders' processes, started on first use and ended on leaving the `with` block."""

    def __init__(self, threads: int, rounds: int, **environment: str) -> None:
        super().__init__()
        self.threads, self.rounds = threads, rounds
        self.environment = KEEP_MEMORY | KEEP_COMPILED | environment
        self._workers: dict[tuple[str, int, bool], tuple[ProcessPoolExecutor, int]] = {}

    def _key(self, name: str) -> tuple[str, int, bool]:
        contender = CONTENDERS[name]
        return contender.module, contender.threads or self.threads, contender.bfloat16

    def worker(self, name: str) -> ProcessPoolExecutor:
        if (key := self._key(name)) not in self._workers:
            worker = self.enter_context(start_worker(key[1], self.environment))
            self._workers[key] = worker, worker.submit(os.getpid).result()
        return self._workers[key][0]

    def gather(self, calls: Mapping[str, Callable[[], Any]], patience: float) -> dict[str, Any]:
        """Each call's result in its contender's process. A process that hangs is ended."""
        jobs = {name: self.worker(name).submit(call) for name, call in calls.items()}
        _, late = wait(jobs.values(), patience)
        if hung := [name for name, job in jobs.items() if job in late]:
            for key in set(map(self._key, hung)):
                os.kill(self._workers.pop(key)[1], signal.SIGKILL)
            raise HungError(f"{' and '.join(hung)} gave no answer in {patience:g} s")
        return {name: job.result() for name, job in jobs.items()}

    def answers(self, case: Case, names: Sequence[str], patience: float) -> dict[str, Any]:
        """Prepares these contenders, all at once, and waits until their threads are idle."""
        answers = self.gather({name: partial(prepare, name, case) for name in names}, patience)
        for name in names:
            self.worker(name).submit(settle).result()
        return answers

    def compare(
        self, case: Case, names: Sequence[str], seconds: float = 0.1, patience: float = 900
    ) -> dict[str, float]:
        """Seconds a call for each contender, once all are seen to give the same answers."""
        if isinstance(case.network, Imported) and case.task == "infer":
            self.worker("torch").submit(export, case.network).result()
        ours = [name for name in names if name.startswith("cnn")]
        others = [name for name in names if name not in ours]
        # On busy cores, cnn would keep to one thread for the first half second of the rounds.
        theirs = self.answers(case, others, patience)
        check_agreement(self.answers(case, ours, patience) | theirs)
        turns = {name: partial(take_turn, self.worker(name), name, seconds) for name in names}
        peers = [name for name in others if not CONTENDERS[name].bfloat16]
        return alternate(turns, self.rounds, peers)
