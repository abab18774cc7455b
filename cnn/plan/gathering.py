"""Turns a view into the tables of the kernel that copies it, cnn_ext/ops/gather.pyx."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from cnn.core.arrays import Array
from cnn.plan.rearranging import NOWHERE, View, outer_sum
from cnn_ext.engine import Op, Tensor

if TYPE_CHECKING:
    from cnn_ext.kernels import Kernels


def gather(
    kernels: Kernels,
    itemsize: int,
    view: View,
    target: Tensor,
    wanted: Array,
    overread: set[Tensor],
    then: Kernels.PixelOp | None,
) -> Op:
    """Fills the `wanted` vectors of each pixel. Notes the sources that it reads past the end of."""
    lanes, started = kernels.lanes, ~wanted
    # Without padding, the last vector overlaps the one before. It is filled last, and wholly.
    places = np.minimum(np.arange(0, target.pitch, lanes), target.pitch - lanes)
    each_lane = places[:, None] + np.arange(lanes)
    origins, runs, patterns = [], [], []
    for index, (source, (channels, *axes)) in enumerate(view.parts):
        pixels = outer_sum(axes)
        lowest = np.min(pixels, where=pixels > NOWHERE, initial=pixels.max(initial=0))
        origins.append(np.maximum(pixels - lowest, -1))
        offsets = np.append(channels + lowest, np.full(lanes, NOWHERE))[each_lane]
        if (last_start := source.size - origins[-1].max() - lanes) < 0:
            overread.add(source)
        for vectors, starts, taken in _loads(offsets, last_start if last_start >= 0 else np.inf):
            # Padding lanes may get anything, so they do not keep a copy from being plain.
            padding = each_lane[vectors] >= target.channels
            plain = ((taken == np.arange(lanes)) | padding).all(axis=1)
            kinds = np.where(plain, kernels.PLAIN_RUN, kernels.FIRST_RUN)
            kinds[started[vectors]] = kernels.ADDING_RUN if view.fill == 0 else kernels.BLENDING_RUN
            started[vectors] = True
            taken[kinds == kernels.PLAIN_RUN] = 0
            kinds[taken.max(axis=1) >= lanes] += kernels.APART
            for first, count in _runs(
                np.diff(places[vectors]) == lanes, starts, np.column_stack([kinds, taken])
            ):
                step = starts[first + 1] - starts[first] if count > 1 else 0
                runs.append(
                    (kinds[first], index, starts[first], step, places[vectors[first]], count)
                )
                patterns.append(taken[first])
    if len(blank := np.flatnonzero(~started)):
        origins.append(np.full(target.height * target.width, -1))
        runs += [(kernels.PLAIN_RUN, len(view.parts), 0, 0, places[v], 1) for v in blank]
        patterns += [np.zeros(lanes)] * len(blank)
    order = np.argsort([run[4] % lanes > 0 for run in runs], kind="stable")
    return kernels.Gather(
        (*(part.source for part in view.parts), target),  # nothing is read from the last
        target,
        np.array(origins, np.intp),
        np.array(runs, np.intp)[order],
        np.array(patterns, f"i{itemsize}")[order],
        view.fill or 0,
        then,
    )


def _loads(offsets: Array, last_start: float) -> Iterator[tuple[Array, Array, Array]]:
    """Rounds of one load for each vector that still lacks a value.

    A round is the vectors, where their loads start, and the loaded lane that each lane takes.
    Vectors that would need many rounds come first, and have a load for each lane.
    """
    lanes, lacking = offsets.shape[1], offsets > NOWHERE
    starts = offsets.min(axis=1, where=lacking, initial=np.inf)
    places = np.where(lacking, offsets - starts[:, None], -1)
    rounds = np.count_nonzero(np.diff(np.sort(places // lanes), prepend=-1), axis=1)
    apart = (rounds > max(lanes // 3, 1)) & (places.max(axis=1) < 2**31)
    if apart.any():
        lacking[apart] = False
        yield np.flatnonzero(apart), starts[apart], places[apart]
    while len(vectors := np.flatnonzero(lacking.any(axis=1))):
        left = np.where(lacking[vectors], offsets[vectors], np.inf)
        starts = np.minimum(left.min(axis=1), last_start)
        left -= starts[:, None]
        lacking[vectors] &= left >= lanes
        yield vectors, starts, np.where(left < lanes, left, -1)


def _runs(adjacent: Array, starts: Array, traits: Array) -> Iterator[tuple[int, int]]:
    """The first and count of each run of neighbours that are alike, and start evenly apart."""
    steps = np.diff(starts)
    ends = ~adjacent | (traits[1:] != traits[:-1]).any(axis=1)
    ends[1:] |= (steps[1:] != steps[:-1]) & ~ends[:-1]
    edges = [0, *(np.flatnonzero(ends) + 1).tolist(), len(starts)]
    return ((first, stop - first) for first, stop in pairwise(edges))
