"""The random numbers that a model's own code draws. They follow that model's seed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.random import Generator

_seeds: ContextVar[Iterator[tuple[int, ...]] | None] = ContextVar("seeds", default=None)


@contextmanager
def seed_scope() -> Iterator[None]:
    """What `follow` sets lasts until the end of this."""
    token = _seeds.set(_seeds.get())
    try:
        yield
    finally:
        _seeds.reset(token)


def follow(seed: int | None, stream: int) -> None:
    """Fixes the draws to come, unless `seed` is None. Each `stream` draws other numbers."""
    if seed is not None:
        _seeds.set((seed, draw, stream) for draw in itertools.count())


def generator() -> Generator:
    return np.random.default_rng(None if (seeds := _seeds.get()) is None else next(seeds))
