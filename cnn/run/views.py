"""Other ways to look at a lone layer's batch, which give the same results with less work."""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import CACHE_LINE, FLOAT32, Array
from cnn.graph.node import Graph, Node, in_order
from cnn.graph.shapes import POOLS, UNARY, inverse, make, shape_of
from cnn_ext.engine import address

CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
FULL_LANES = 16  # of the widest vector
FEW_CHANNELS = 4
PAGE, LARGE_RESULT = 4096, 1 << 17  # bytes; values
MOVES = ("reshape", "permute", "slice", "pad")


def is_channels_last(array: Array) -> bool:
    return array.ndim == 4 and array.strides[1] < array.strides[3]


def order_of(x: Array, planar: bool) -> Shape:
    """Channels-last in, channels-last out, as in PyTorch: neither needs transposing."""
    if planar:
        return (0, 1, 3, 2) if x.strides[2] < x.strides[3] else ()
    return CHANNELS_LAST if is_channels_last(x) else ()


def empty_beside(
    x: Array, shape: Shape, dtype: np.dtype[Any] = FLOAT32, order: Shape = ()
) -> Array:
    """Room for a result, with its axes in memory in that `order`.

    A large one starts on a cache line, half a page out of step with `x`: a store that lies just
    ahead of the next load, modulo a page, stalls it.
    """
    size, strides = _laid_out(shape, order, dtype.itemsize)
    if size < LARGE_RESULT:
        return np.ndarray(shape, dtype, strides=strides)
    memory = np.empty(size * dtype.itemsize + PAGE, np.uint8)
    start = (address(x) // CACHE_LINE * CACHE_LINE + PAGE // 2 - address(memory)) % PAGE
    return np.ndarray(shape, dtype, memory, start, strides)


@lru_cache(maxsize=256)
def _laid_out(shape: Shape, order: Shape, itemsize: int) -> tuple[int, Shape | None]:
    stored = [shape[axis] for axis in order]
    strides = (itemsize * math.prod(stored[place + 1 :]) for place in inverse(order))
    return math.prod(shape), tuple(strides) or None


class View:
    """The batch as it is."""

    planar = False
    order: Shape = ()
    merged = 0

    @property
    def key(self) -> tuple[Any, ...]:
        """Views with equal keys can share a plan."""
        return type(self), self.order, self.merged

    def of(self, array: Array) -> Array:
        return array

    def restore(self, result: Array, shape: Shape) -> Array:
        return result.reshape(shape)

    def graph(self, graph: Graph, x: Array) -> Graph:
        """The graph for `x`, which is a batch in this view."""
        if type(self) is View or self.planar:
            return graph
        source = Node("input", shape=x.shape[1:])
        node = replace(graph.outputs[0], inputs=(source,))
        node.shape = shape_of(node)
        return _with_ends(graph, source, node)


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


class Stack(View):
    """Several samples as the channels of one, where their own would leave most lanes idle."""

    def __init__(self, x: Array) -> None:
        self.channels_last = x.shape[1] > 1 and is_channels_last(x)

    def restore(self, result: Array, shape: Shape) -> Array:
        if not self.channels_last:
            return result.reshape(shape)
        restored, planes = empty_beside(result, shape, order=CHANNELS_LAST), result.reshape(shape)
        for channel in range(shape[1]):  # in one assignment, the inner loop would be over these few
            restored[:, channel] = planes[:, channel]
        return restored

    def of(self, array: Array) -> Array:
        stacked = _fullest_stack(*array.shape[:2])
        return array.reshape(len(array) // stacked, -1, *array.shape[2:])


class Planes(View):
    """Each channel as a row of a grey image, which needs no change of layout."""

    planar = True

    def of(self, array: Array) -> Array:
        return array.reshape(len(array), 1, array.shape[1], -1)


class Lines(View):
    """The end of memory's axes as the lanes, so that a rearrangement is one copy and no more.

    `order` has a sample's axes from the outermost in, and the last `merged` of them are a line.
    """

    def __init__(self, order: Shape, merged: int) -> None:
        self.order, self.merged = order, merged
        self._there = (0, *(axis + 1 for axis in order))
        self._back = inverse(self._there)

    def lines(self, shape: Shape) -> tuple[Shape, Shape]:
        """A sample's sizes in that order, and as (1, lines, length)."""
        stored = tuple(shape[axis] for axis in self.order)
        return stored, (1, math.prod(stored[: -self.merged]), math.prod(stored[-self.merged :]))

    def of(self, array: Array) -> Array:
        stored = array.transpose(self._there)
        lines = stored.reshape(len(array), 1, -1, math.prod(stored.shape[-self.merged :]))
        return lines.transpose(CHANNELS_FIRST)

    def restore(self, result: Array, shape: Shape) -> Array:
        stored = result.transpose(CHANNELS_LAST).reshape([shape[axis] for axis in self._there])
        return stored.transpose(self._back)

    def graph(self, graph: Graph, x: Array) -> Graph:
        source, (last,) = Node("input", shape=x.shape[1:]), graph.outputs
        stored = make("permute", source, axes=(1, 2, 0))
        stored = make("reshape", stored, shape=self.lines(graph.inputs[0].shape)[0])
        result = make("permute", stored, axes=inverse(self.order))
        for node in graph.nodes[1:]:
            result = replace(node, inputs=(result,))
        result = make("permute", result, axes=self.order)
        result = make("reshape", result, shape=self.lines(last.shape)[1])
        return _with_ends(graph, source, make("permute", result, axes=(2, 0, 1)))


class PixelLanes(Lines):
    """A channel's pixels as the lanes, and its place among the channels as the last axis."""

    def __init__(self, rank: int) -> None:
        super().__init__(tuple(range(rank)), rank - 1)

    def graph(self, graph: Graph, x: Array) -> Graph:
        source, node = Node("input", shape=x.shape[1:]), graph.nodes[-1]
        if node.op == "prelu":
            slopes = make("reshape", node.inputs[1], shape=(1, 1, -1))
            result = make("prelu", source, slopes)
        else:
            arguments = node.arguments | {"channel_axis": 2}
            result = replace(node, inputs=(source,), arguments=arguments, shape=source.shape)
        return _with_ends(graph, source, result)


def _with_ends(graph: Graph, source: Node, result: Node) -> Graph:
    return replace(graph, inputs=[source], nodes=in_order([source, result]), outputs=[result])


def _rearranges(graph: Graph) -> bool:
    """Whether it is a chain that only moves the values of one input, and keeps their rank."""
    return (
        len(graph.nodes) > 1
        and graph.outputs == graph.nodes[-1:]
        and len(graph.outputs[0].shape) == len(graph.inputs[0].shape)
        and all(
            node.inputs == (before,)
            and (node.op in MOVES or node.arguments.get("mode", "").startswith("nearest"))
            for before, node in pairwise(graph.nodes)
        )
    )


def _by_channel(graph: Graph, by_planes: bool) -> bool:
    """Whether it is one operator that is quicker with `PixelLanes`."""
    source, others, node = graph.nodes[0], graph.nodes[1:-1], graph.nodes[-1]
    if graph.outputs != [node] or node.inputs[:1] != (source,) or node.shape != source.shape:
        return False
    if node.op == "prelu":
        weights = all(
            other.op in ("weight", "reshape") and source not in other.inputs for other in others
        )
        return by_planes and weights and math.prod(node.inputs[1].shape[1:]) == 1
    few = "softmax" in node.op and node.arguments["axis"] == 0 and node.shape[0] <= FULL_LANES
    return not others and (few or (by_planes and node.arguments.get("per") == "channel"))


def lone_node(graph: Graph) -> Node | None:
    """The graph's operator, if it has only one."""
    nodes = [node for node in graph.nodes if node.op != "weight"]
    alone = len(graph.inputs) == 1 and len(nodes) == 2 and graph.outputs == nodes[1:]
    return nodes[1] if alone and nodes[1].inputs == (nodes[0],) else None


def _by_planes(x: Array) -> bool:
    """Whether its channels lie apart, or are too few for the lanes."""
    return x.ndim > 2 and (x.strides[1] >= x.strides[-1] or x.shape[1] <= FEW_CHANNELS)


def _lines_for(graph: Graph, x: Array) -> View | None:
    rank, before, after = x.ndim - 1, x.shape[1:], graph.outputs[0].shape
    by_planes = _by_planes(x)
    if _by_channel(graph, by_planes) and math.prod(before[1:]) >= FULL_LANES:
        return PixelLanes(rank)
    if not _rearranges(graph):
        return None
    if graph.training and is_channels_last(x) and min(before[0], after[0]) < FULL_LANES:
        view = Lines((1, 2, 0), 2)
    elif by_planes:
        view = Lines(tuple(range(rank)), rank - 1 if before[1:] == after[1:] else 1)
    else:
        return None
    lengths = (view.lines(shape)[1][-1] for shape in (before, after))
    return view if min(lengths) >= FULL_LANES else None


def view_for(graph: Graph, x: Array) -> View:
    op = node.op if (node := lone_node(graph)) else ""
    if op in UNARY and x.ndim > 2 and x.flags.c_contiguous:
        return Rows()
    if op == "group_norm" and _by_planes(x) and math.prod(x.shape[2:]) >= FULL_LANES:
        return Planes()
    if x.ndim in (3, 4) and (view := _lines_for(graph, x)):
        return view
    if not graph.training:
        return View()
    if op in UNARY and is_channels_last(x):
        return ChannelsLastRows()
    if op == "batch_norm" and math.prod(x.shape[2:]) >= FULL_LANES:
        return View() if is_channels_last(x) and x.shape[1] > 2 else Planes()
    few = x.ndim > 2 and x.shape[1] <= (FEW_CHANNELS if x.flags.c_contiguous else 2)
    if op in POOLS and few and x[0, 0].size > 1:
        return Stack(x)
    return View()
