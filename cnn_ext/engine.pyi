from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

MAX_PIECES: int
MAX_PORTS: int
openmp: bool
splits_avx512: bool
build_flags: str

def cpu_supports(name: str) -> bool: ...
def address(array: NDArray[Any]) -> int: ...
def count_cpus() -> int: ...
def set_threads(limit: int, openmp_default: int) -> None: ...
def get_threads() -> int: ...

class Tensor:
    count: int
    channels: int
    height: int
    width: int
    pitch: int
    size: int
    local: bool
    borrowable: bool
    memory: memoryview
    def __init__(
        self, count: int, channels: int, height: int = 1, width: int = 1, pitch: int | None = None
    ) -> None: ...
    def alias(self, base: Tensor) -> None: ...
    def bind(self, memory: NDArray[Any], count: int, thread_step: int = 0) -> None: ...

class Op:
    label: str
    flops: float
    tensors: tuple[Tensor, ...]
    scratch: Tensor | None
    sums: Tensor | None
    overread: Tensor | None
    cost: float
    grain: int
    max_parts: int
    max_blocks: int
    whole: bool

class PythonOp(Op):
    function: Callable[[int], None]
    def __init__(
        self, function: Callable[[int], None], tensors: tuple[Tensor, ...] = ()
    ) -> None: ...

class Program:
    ops: list[Op]
    capacity: int
    stage_count: int
    max_threads: int
    def __init__(self, stages: Sequence[Any], capacity: int, max_threads: int) -> None: ...
    def run(self, samples: int, *arrays: NDArray[Any]) -> None: ...
    def start_timing(self) -> None: ...
    def stop_timing(self) -> list[float]: ...
