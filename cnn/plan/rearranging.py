"""Slices, pads, permutes and the like as descriptions, which compose without moving any data."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, product
from typing import NamedTuple, Self

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn_ext.engine import Tensor

NOWHERE = -math.inf  # an offset that stays so whatever is added to it


class Shared(Tensor):
    """An array that all samples read: its size, and so its step between samples, is 0."""

    def __init__(self, array: Array) -> None:
        super().__init__(0, array.size, 0)
        self.bind(array.reshape(-1).view(np.uint8), 0)


def owner(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one has: itself, unless it is another's in a new shape."""
    return getattr(tensor, "base", None) or tensor


class Part(NamedTuple):
    """Value (i, j, ...) lies at offsets[0][i] + offsets[1][j] + ... in a sample of `source`."""

    source: Tensor
    offsets: tuple[Array, ...]  # floats, so that they can be NOWHERE

    @property
    def is_empty(self) -> bool:
        return any(axis.max() == NOWHERE for axis in self.offsets)

    def overlaps(self, other: Self) -> bool:
        pairs = zip(self.offsets, other.offsets, strict=True)
        return all((mine + theirs).max() > NOWHERE for mine, theirs in pairs)


class Window(NamedTuple):
    """Whole vectors at even steps, which a pointwise pass can use where they lie."""

    source: Tensor
    offset: int
    pixel_step: int
    vector_step: int

    @classmethod
    def whole(cls, tensor: Tensor, lanes: int) -> "Window":
        return cls(owner(tensor), 0, tensor.pitch * (tensor.size > tensor.pitch), lanes)

    def is_all_of(self, like: Tensor, lanes: int) -> bool:
        """Whether it covers a source that is laid out like `like`."""
        return self[1:] == Window.whole(like, lanes)[1:] and self.source.size == like.size


class View(NamedTuple):
    """A sample made of parts. They overlap only if `fill` is 0, and then add up.

    A shape of () counts as (1,).
    """

    parts: tuple[Part, ...]
    fill: float | None = None  # for what no part holds

    @classmethod
    def strided(cls, source: Tensor, shape: Shape, steps: Sequence[int]) -> "View":
        axes = zip(shape or (1,), steps or (0,), strict=True)
        return cls((Part(source, tuple(np.arange(n, dtype=float) * step for n, step in axes)),))

    @classmethod
    def whole(cls, tensor: Tensor, shape: Shape) -> "View":
        steps = [tensor.pitch * math.prod(shape[axis + 1 :]) for axis in range(1, len(shape))]
        return cls.strided(owner(tensor), shape, (1, *steps))

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.parts[0].offsets))

    def permuted(self, axes: Sequence[int]) -> "View":
        parts = (Part(source, tuple(all_[axis] for axis in axes)) for source, all_ in self.parts)
        return View(tuple(parts), self.fill)

    def taken(self, axis: int, places: Array) -> "View":
        """Its values at `places` along `axis`. A place of -1 gets `fill`."""
        parts = [
            Part(source, (*old[:axis], np.append(old[axis], NOWHERE)[places], *old[axis + 1 :]))
            for source, old in self.parts
        ]
        return View(tuple([part for part in parts if not part.is_empty] or parts[:1]), self.fill)

    def summed(self, axis: int, places: Array, size: int) -> "View":
        """The transpose of `taken`, for a `fill` of 0: each value is added at its place."""
        parts: list[Part] = []
        left = np.arange(len(places))
        while len(left):  # the first value for each place, then the second...
            found, first = np.unique(places[left], return_index=True)
            back = np.full(size, -1)
            back[found], left = left[first], np.delete(left, first)
            parts += self.taken(axis, back).parts
        return View(tuple(parts), 0.0)

    def padded(self, axis: int, before: int, after: int) -> "View":
        places = np.full(before + self.shape[axis] + after, -1)
        places[before : len(places) - after] = np.arange(self.shape[axis])
        return self.taken(axis, places)

    def reshaped(self, shape: Shape) -> "View | None":
        """None if the offsets are no sum over the new axes."""
        parts = []
        for source, old in self.parts:
            new: list[Array] = []
            for merged, sizes in _regroup(old, shape or (1,)):
                if (split := _split(merged, sizes)) is None:
                    return None
                new += split
            parts.append(Part(source, tuple(new)))
        return View(tuple(parts), self.fill)

    def plus(self, other: "View") -> "View | None":
        """Their sum, if it needs no arithmetic: each is zero wherever the other has a part."""
        if not self.fill == other.fill == 0 or self.shape != other.shape:
            return None
        if any(a.overlaps(b) for a, b in product(self.parts, other.parts)):
            return None
        return View(self.parts + other.parts, 0.0)

    def window(self, lanes: int) -> Window | None:
        (source, offsets), *others = self.parts
        start = sum(axis[0] for axis in offsets)
        if others or any(axis.min() == NOWHERE for axis in offsets):
            return None
        channels, *pixels = (axis - axis[0] for axis in offsets)
        pixel_step = next((axis[1] for axis in reversed(pixels) if len(axis) > 1), 0)
        step = pixel_step
        for axis in reversed(pixels):
            if not np.array_equal(axis, np.arange(len(axis)) * step):
                return None
            step *= len(axis)
        for vector_step in lanes, 0:
            vector, lane = np.divmod(np.arange(len(channels)), lanes)
            if np.array_equal(channels, vector * vector_step + lane):
                return Window(source, int(start), int(pixel_step), vector_step)
        return None


def concatenated(views: Sequence[View], axis: int) -> View:
    """Of views that have no `fill`."""
    edges = [0, *accumulate(view.shape[axis] for view in views)]
    placed = (v.padded(axis, edges[i], edges[-1] - edges[i + 1]) for i, v in enumerate(views))
    return View(tuple(part for view in placed for part in view.parts))


def outer_sum(axes: Sequence[Array]) -> Array:
    """The offsets of several axes as those of one."""
    return reduce(np.add.outer, axes, np.zeros(1)).ravel()


def _regroup(old: Sequence[Array], shape: Shape) -> Iterator[tuple[Array, Shape]]:
    """The shortest runs of old axes, merged, that hold as many values as a run of the new."""
    old_ends = list(accumulate(map(len, old), lambda a, b: a * b))
    new_ends = list(accumulate(shape, lambda a, b: a * b))
    i = j = 0
    for end in sorted(set(old_ends) & set(new_ends)):
        stop_i, stop_j = (sum(n <= end for n in ends) for ends in (old_ends, new_ends))
        yield outer_sum(old[i:stop_i]), shape[j:stop_j]
        i, j = stop_i, stop_j


def _split(offsets: Array, sizes: Shape) -> list[Array] | None:
    """The inverse of `outer_sum`, where there is one."""
    axes = []
    for size in sizes[:-1]:
        table = offsets.reshape(size, -1)
        row, column = divmod(int(table.argmax()), table.shape[1])
        offsets = table[row] - np.nan_to_num(table[row, column], neginf=0)
        axes.append(table[:, column])
        if not np.array_equal(np.add.outer(axes[-1], offsets), table):
            return None
    return [*axes, offsets]
