"""Keeps the newest plans, within limits of number and of bytes."""

from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

from cnn.core import runtime
from cnn.core.runtime import clock

MAX_PLANS = 8
SPARE_BYTES = 16 << 20  # of the plans that are kept beside the newest


class HasBytes(Protocol):
    @property
    def bytes(self) -> int: ...


Kept = TypeVar("Kept", bound=HasBytes)


class PlanCache(Generic[Kept]):
    """It empties when copied, or when a plan's premises change."""

    def __init__(self, most: int = MAX_PLANS, spare_bytes: int = SPARE_BYTES) -> None:
        self._limits = most, spare_bytes
        self._kept: dict[Hashable, Kept] = {}
        self._structure = clock.structure

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return PlanCache, self._limits

    def get(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        kept, (most, spare_bytes) = self._kept, self._limits
        if self._structure != clock.structure:
            kept.clear()
            self._structure = clock.structure
        if (found := kept.get(key)) is None:
            with runtime.lock:
                while len(kept) >= most or sum(one.bytes for one in kept.values()) > spare_bytes:
                    del kept[next(iter(kept))]
                found = kept[key] = make()
        return found
