"""Other ways to look at a lone layer's batch, which give the same results with less work."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.graph.node import Graph, Node
from cnn.graph.shapes import POOLS, UNARY, shape_of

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

    def graph(self, graph: Graph, x: Array) -> Graph:
        """The graph for `x`, which is a batch in this view."""
        if type(self) is View or self.planar:
            return graph
        source = Node("input", shape=x.shape[1:])
        node = replace(graph.nodes[1], inputs=(source,))
        node.shape = shape_of(node)
        return replace(graph, inputs=[source], nodes=[source, node], outputs=[node])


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


def lone_node(graph: Graph) -> Node | None:
    """The graph's operator, if it has only one."""
    alone = len(graph.inputs) == 1 and len(graph.nodes) == 2 and graph.outputs == graph.nodes[1:]
    return graph.nodes[1] if alone and len(graph.nodes[1].inputs) == 1 else None


def view_for(graph: Graph, x: Array) -> View:
    op = node.op if (node := lone_node(graph)) else ""
    if op in UNARY and x.ndim > 2 and x.flags.c_contiguous:
        return Rows()
    if not graph.training:
        return View()
    if op in UNARY and is_channels_last(x):
        return ChannelsLastRows()
    if op == "batch_norm" and math.prod(x.shape[2:]) >= SMALLEST_PLANE:
        return View() if is_channels_last(x) and x.shape[1] > 2 else Planes(x)
    if op in POOLS and x.ndim == 4 and x.shape[1] <= 2 and x[0, 0].size > 1:
        return Stack(x)
    return View()
