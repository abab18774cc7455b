"""A tensor of a plan, with what lowering knows about it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.plan.rearranging import View, Window
from cnn_ext.engine import Tensor


class Value(Tensor):
    """A batch on its way through a plan. `shape` is that of one sample, channels first."""

    def __init__(self, batch: int, shape: Shape, lanes: int, needs_gradient: bool) -> None:
        channels, height, *rest = (*shape, 1, 1)
        super().__init__(batch, channels, height, math.prod(rest), -(-channels // lanes) * lanes)
        self.shape, self.needs_gradient = shape, needs_gradient
        self.source_view: View | None = None  # if it only rearranges other values
        self.base: Tensor | None = None  # if it even lies as one of them does, in the same memory
        self.fills_lanes = False  # its one channel is in every lane
        self.port: int | None = None  # if it is one of the caller's arrays
        self.unpadded: Value | None = None  # the same array, as a gather can read it in place
        self.permuted_from: tuple[Value, Sequence[int]] | None = None

    def window(self, lanes: int) -> Window:
        """Where a pointwise pass reads it: in its source, if that can be done."""
        return (self.source_view and self.source_view.window(lanes)) or Window.whole(self, lanes)

    def view(self, samples: int, dtype: np.dtype[Any]) -> Array:
        """The first `samples` as an NCHW array, for Python code between two stages."""
        flat = np.frombuffer(self.memory, dtype, samples * self.size)
        pixels = flat.reshape(samples, -1, self.pitch)[..., : self.channels]
        return pixels.swapaxes(1, 2).reshape(samples, *self.shape)
