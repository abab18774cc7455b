"""What one pass over all the training targets finds."""

import math
from typing import Any

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.data.levels import is_whole

MAX_DISTINCT = 1 << 12  # of the values in masks and rows; single labels have no limit


class Survey:
    """The targets' shape, type, distinct values and spread. `add` takes them a block at a time."""

    def __init__(self) -> None:
        self.shape: Shape = ()
        self.dtype = np.dtype(bool)
        self.distinct: set[Any] | None = set()  # None once there are too many
        self.rows_sum_to_one = True
        self.lowest, self.highest, self.whole = math.inf, -math.inf, True  # of those with a mean
        self._count = 0
        self._origin: Any = None  # sums are taken from here, so that large values keep their digits
        self._sums: Any = 0.0

    def add(self, block: Array) -> "Survey":
        self.shape, self.dtype = block.shape[1:], block.dtype
        if block.dtype.kind == "f" and not np.isfinite(block).all():
            raise ValueError("the labels hold NaN or infinite values: remove those samples")
        if self.distinct is not None:
            self._add_distinct(self.distinct, block)
        if block.dtype.kind in "biuf" and not (block.dtype.itemsize == 1 and block.ndim > 2):
            self._add_moments(block if block.ndim > 1 else block[:, None])
        else:
            self.rows_sum_to_one = False
        return self

    def _add_distinct(self, distinct: set[Any], block: Array) -> None:
        if math.prod(self.shape) == 1:
            distinct.update(block.reshape(-1).tolist())
        elif block.dtype == np.uint8:
            distinct.update(np.flatnonzero(np.bincount(block.reshape(-1))).tolist())
        else:
            distinct.update(np.unique(block)[: MAX_DISTINCT + 1].tolist())
            self.distinct = distinct if len(distinct) <= MAX_DISTINCT else None

    def _add_moments(self, block: Array) -> None:
        values = block.astype(np.float64)
        self.lowest = min(self.lowest, float(values.min()))
        self.highest = max(self.highest, float(values.max()))
        self.whole = self.whole and is_whole(block)
        self.rows_sum_to_one &= bool((np.abs(values.sum(axis=1) - 1) < 1e-3).all())
        # Columns of a table and channels of an image each have their own. A bare plane has one.
        columns = values.shape[1] if values.ndim != 3 else 1
        values = values.reshape(len(values), columns, -1)
        if self._origin is None:
            self._origin = values.mean(axis=(0, 2))
        values -= self._origin[:, None]
        self._sums = self._sums + np.array([values.sum((0, 2)), np.square(values).sum((0, 2))])
        self._count += values[:, 0].size

    def mean_and_deviation(self) -> tuple[Array, Array] | None:
        """Of each column or channel, unless the targets are text or 8-bit images."""
        if not self._count:
            return None
        shift, square = self._sums / self._count
        return self._origin + shift, np.sqrt(np.maximum(square - shift**2, 0))

    def only(self, *values: Any) -> bool:
        """Whether the targets have no values but these."""
        return self.distinct is not None and self.distinct <= set(values)
