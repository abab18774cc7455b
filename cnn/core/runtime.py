"""Which kernels run, and on how many threads."""

import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from cnn.core.arguments import whole_number
from cnn_ext import engine, kernels

KERNEL_SETS = ("baseline", "avx2", "avx512")
MAX_THREADS = 1024
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/PID/stat


class Clock:
    """Counts the changes that can make a plan stale, so that checking costs one comparison."""

    weights = 0
    structure = 0


clock = Clock()
lock = threading.RLock()  # held while weights are drawn and plans are made


def supported_kernel_sets() -> list[str]:
    built = (name for name in KERNEL_SETS if kernels.modules_of(name))
    return [name for name in built if engine.cpu_supports(name)]


def use_kernel_set(name: str) -> None:
    global kernel_set
    if name not in (supported := supported_kernel_sets()):
        problem = "not a kernel set"
        if name in KERNEL_SETS:
            problem = "not built" if engine.cpu_supports(name) else "not supported by this CPU"
        raise ValueError(f"CNN_ISA={name!r} is {problem}; choose from {', '.join(supported)}")
    kernel_set = name
    clock.structure += 1


def load_kernels(name: str) -> Any:
    return kernels.load(name)


def kernels_for(channels: Iterable[int] = ()) -> Any:
    """The module for a network whose convolutions have these numbers of output channels.

    Vectors run across channels, so 16 lanes only add padding where 8 hold every convolution's.
    Where they take twice as long as 8, it is enough that 8 hold one's and 16 the others'.
    """
    counts, widest = sorted(channels), 16 if engine.splits_avx512 else 8
    if kernel_set == "avx512" and counts and counts[0] <= 8 and counts[-1] <= widest:
        return load_kernels("avx2")
    return load_kernels(kernel_set)


def set_num_threads(count: int) -> None:
    """Compute on `count` threads. A forked child and a build without OpenMP keep to one."""
    count = whole_number("the number of threads", count, 1, MAX_THREADS)
    # This overrules any limit that another library has put on OpenMP so far. The engine reports
    # that limit while it has none of its own.
    engine.set_threads(MAX_THREADS, 0)
    _use_threads(count, engine.get_threads())


def _use_threads(count: int, openmp_limit: int) -> None:
    """Use `count` threads, or OpenMP's limit where that is lower and not `openmp_limit`."""
    global max_threads
    max_threads = count if engine.openmp and not _forked else 1
    engine.set_threads(max_threads, openmp_limit)
    clock.structure += 1


def get_num_threads() -> int:
    """The threads that a call from this thread would use now, under any threadpoolctl limit."""
    return engine.get_threads()


def describe() -> dict[str, str]:
    return {
        "kernel set": kernel_set,
        "supported kernel sets": ", ".join(supported_kernel_sets()),
        "threads": str(get_num_threads()),
        "OpenMP": "yes" if engine.openmp else "no (serial build)",
        "build flags": engine.build_flags,
    }


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def cpu_quotas(root: str = "/sys/fs/cgroup", groups: str = "/proc/self/cgroup") -> Iterator[int]:
    """The CPU limits of this process's control groups (versions 1 and 2) and their parents."""
    for line in _read(groups).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = [name for name in path.split("/") if name]
        for depth in range(len(names) + 1):
            folder = os.path.join(root, "cpu" if controllers else "", *names[:depth])
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = " ".join(_read(os.path.join(folder, name)) for name in files).split()
            if len(words) == 2 and words[0].isdigit():
                yield max(1, int(words[0]) // int(words[1]))


def _requested_threads() -> int:
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(first) if first.isdecimal() else 0


def _was_forked() -> bool:
    fields = _read("/proc/self/stat").rpartition(")")[2].split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _after_fork() -> None:
    # OpenMP's threads do not survive a fork, and a team would wait for them for ever.
    global _forked, lock
    _forked, lock = True, threading.RLock()
    set_num_threads(1)


kernel_set = "baseline"
max_threads = 1
_forked = _was_forked()
_cpus = engine.count_cpus()
_openmp_default = _requested_threads() or _cpus
use_kernel_set(os.environ.get("CNN_ISA", "").strip().lower() or supported_kernel_sets()[-1])
_use_threads(min(_openmp_default, _cpus, MAX_THREADS, *cpu_quotas()), _openmp_default)
os.register_at_fork(after_in_child=_after_fork)
