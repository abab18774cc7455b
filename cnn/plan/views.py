"""Other ways to look at a lone layer's batch, which give the same results with less work."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array

if TYPE_CHECKING:
    from cnn.nn.base import Layer

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
SMALLEST_PLANE = 16  # pixels: planes.pyx needs a whole vector of them


def is_channels_last(array: Array) -> bool:
    return array.ndim == 4 and array.strides[1] < array.strides[3]


def empty_channels_last(shape: Shape, dtype: np.dtype[np.generic]) -> Array:
    return np.empty([shape[axis] for axis in CHANNELS_LAST], dtype).transpose(CHANNELS_FIRST)


class View:
    """The batch as it is."""

    planar = False

    def of(self, array: Array) -> Array:
        return array

    def restore(self, result: Array, shape: Shape) -> Array:
        return result.reshape(shape)


class Rows(View):
    """An activation does not care where a value lies, so it needs no change of layout."""

    def of(self, array: Array) -> Array:
        return array.reshape(len(array), -1)


class ChannelsLastRows(Rows):
    def of(self, array: Array) -> Array:
        return super().of(array.transpose(CHANNELS_LAST))

    def restore(self, result: Array, shape: Shape) -> Array:
        return result.reshape([shape[axis] for axis in CHANNELS_LAST]).transpose(CHANNELS_FIRST)


@lru_cache(maxsize=64)
def _fullest_stack(samples: int, channels: int) -> int:
    """The divisor of `samples` that wastes fewest lanes, in vectors of 8."""
    divisors = (count for count in range(1, 33) if samples % count == 0)
    return min(divisors, key=lambda count: math.ceil(count * channels / 8) / count)


class ChannelsFirst(View):
    """A view whose results lie as NCHW, and are rearranged if x was channels-last."""

    def __init__(self, x: Array) -> None:
        self.channels_last = x.shape[1] > 1 and is_channels_last(x)

    def restore(self, result: Array, shape: Shape) -> Array:
        if not self.channels_last:
            return result.reshape(shape)
        restored, planes = empty_channels_last(shape, result.dtype), result.reshape(shape)
        for channel in range(shape[1]):  # in one assignment, the inner loop would be over these few
            restored[:, channel] = planes[:, channel]
        return restored


class Stack(ChannelsFirst):
    """Several samples as the channels of one, where their own would leave most lanes idle."""

    def of(self, array: Array) -> Array:
        stacked = _fullest_stack(*array.shape[:2])
        return array.reshape(len(array) // stacked, -1, *array.shape[2:])


class Planes(ChannelsFirst):
    """Each channel as a row of a grey image, which needs no change of layout."""

    planar = True

    def of(self, array: Array) -> Array:
        return array.reshape(len(array), 1, array.shape[1], -1)


def inference_view(layer: Layer, x: Array) -> View:
    return Rows() if layer._is_pointwise and x.ndim > 2 and x.flags.c_contiguous else View()


def training_view(layer: Layer, x: Array) -> View:
    if layer._is_pointwise and is_channels_last(x) and not x.flags.c_contiguous:
        return ChannelsLastRows()
    if layer._reads_planes and math.prod(x.shape[2:]) >= SMALLEST_PLANE:
        return View() if is_channels_last(x) and x.shape[1] > 2 else Planes(x)
    if layer._is_channelwise and x.ndim == 4 and x.shape[1] <= 2 and x[0, 0].size > 1:
        return Stack(x)
    return inference_view(layer, x)
