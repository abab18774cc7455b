"""The little morphology that finding a glyph needs, on two-dimensional arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Plane = NDArray[Any]


def spread(plane: Plane, window: int, pick: np.ufunc) -> Plane:
    """The `np.maximum` or `np.minimum` of the square around each pixel. `window` is odd."""
    plane = np.pad(plane, window // 2, mode="edge")
    covered = 1
    while covered < window:  # each pass doubles the square that a pixel has seen
        step = min(covered, window - covered)
        plane = pick(plane[:-step], plane[step:])
        plane = pick(plane[:, :-step], plane[:, step:])
        covered += step
    return plane


def grow(plane: Plane, radius: int) -> Plane:
    """Widen light marks by `radius` all round, or narrow them if it is negative."""
    pick = np.maximum if radius > 0 else np.minimum
    # A square and a diamond add up to an octagon, which is round enough.
    square = round(abs(radius) * 0.41)
    plane = spread(plane, 2 * square + 1, pick)
    for _ in range(abs(radius) - square):
        wide = np.pad(plane, 1, mode="edge")
        across, down = pick(wide[1:-1, :-2], wide[1:-1, 2:]), pick(wide[:-2, 1:-1], wide[2:, 1:-1])
        plane = pick(plane, pick(across, down))
    return plane


def solidity(mask: Plane) -> float:
    """The share of the cells between each row's first and last mark that are marked."""
    rows = mask[mask.any(axis=1)]
    spans = rows.shape[1] - rows.argmax(axis=1) - rows[:, ::-1].argmax(axis=1)
    return float(rows.sum() / spans.sum())


def regions(mask: Plane) -> Plane:
    """Number the connected regions of `mask` from 0. Cells that meet at a corner are connected."""
    steps = np.diff(mask.astype(np.int8), axis=1, prepend=0, append=0)
    starts, ends = np.flatnonzero(steps > 0), np.flatnonzero(steps < 0)
    pitch = steps.shape[1]
    parent = list(range(len(starts)))

    def root(run: int) -> int:
        while parent[run] != run:
            parent[run] = parent[parent[run]]
            run = parent[run]
        return run

    # Join each run of cells along a row to the runs that it touches in the row above.
    firsts = np.searchsorted(ends, starts - pitch).tolist()
    lasts = np.searchsorted(starts, ends - pitch, side="right").tolist()
    for run, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        for above in range(first, last):
            parent[root(above)] = root(run)
    numbers = np.unique([root(run) for run in range(len(parent))], return_inverse=True)[1]
    result = np.full(mask.shape, -1)
    result[mask] = np.repeat(numbers, ends - starts)
    return result
