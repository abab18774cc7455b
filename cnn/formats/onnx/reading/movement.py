"""Operators that move values: reshapes, parts, joins and padding."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

import cnn.functional as F
import cnn.nn as nn
from cnn.core.arguments import LARGEST
from cnn.core.size import Size, holds_size, value_of
from cnn.formats.onnx.reading.batch import Batch, Samples, aligned
from cnn.formats.onnx.reading.node import Node, Operator, fixed, short
from cnn.graph.symbol import BATCH, MIXES
from cnn.graph.tensor import Tensor, cat

MAX_PARTS = 256  # of a Gather, each of which is a slice
PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
PAD_LAYERS = {
    "constant": nn.ZeroPad2d,
    "reflect": nn.ReflectionPad2d,
    "edge": nn.ReplicationPad2d,
}


def fix_sizes(x: Batch) -> None:
    """Makes the model refuse inputs that would give `x` another shape."""
    for size in x.sizes:
        int(size)


def _reshaped(x: Batch, given: list[Any], batch: int | None) -> Batch:
    """`given` are a Reshape's sizes, without zeros. The samples must stay apart, along one axis."""
    if x.axis is None:
        return x.reshaped(given, None)
    for axis, size in enumerate(given):
        sizes = given.copy()
        if isinstance(size, Samples):
            sizes[axis] = size.factor
        elif batch and value_of(size) > 0 and value_of(size) % batch == 0:
            sizes[axis] = size // batch
        elif value_of(size) != -1:
            continue
        if any(isinstance(other, Samples) for other in sizes):
            continue
        values, total = list(value_of(tuple(sizes))), math.prod(x.shape)
        if -1 in values:
            values[values.index(-1)] = total // -math.prod(values)
        if (math.prod(values[:axis]), math.prod(values)) == (math.prod(x.shape[: x.axis]), total):
            if axis == 0 and values[0] == 1:
                sizes[0] = 1
            return x.reshaped(sizes, axis)
    raise ValueError(f"shape={given} for {x} does not keep each sample's values together")


def _reshape(node: Node) -> Batch:
    x, given, own = node.x, node.argument("shape", 1), node.file.sizes(node.x)
    if not node.get("allowzero"):
        given = [
            own[i] if type(size) is int and size == 0 else size for i, size in enumerate(given)
        ]
    y = _reshaped(x, given, node.file.batch)
    if y.tensor.node.op == "reshape" and node.file.fixes_sizes and not holds_size(tuple(given)):
        fix_sizes(x)  # with as many pixels in another shape, the reshape would scramble them
    return y


def _flatten(node: Node) -> Batch:
    x, axis = node.x, node.get("axis", 1)
    if axis in (1, 1 - x.rank) and not x.whole:
        return x.reshaped((1, -1), x.axis)
    own = node.file.sizes(node.x)
    return _reshaped(x, [math.prod(own[:axis]), math.prod(own[axis:])], node.file.batch)


def _squeeze(node: Node) -> Batch:
    x = node.x
    ones = [axis for axis, size in enumerate(x.shape) if size == 1 and axis != x.axis]
    return x.without(node.argument("axes", 1, ones))


def _with_axes(x: Batch, axes: list[int]) -> Batch:
    rank = x.rank + len(axes)
    kept = sorted({*range(rank)} - {range(rank)[axis] for axis in axes})
    sizes = dict(zip(kept, x.sizes, strict=True))
    axis = None if x.axis is None else kept[x.axis]
    return x.reshaped([sizes.get(place, 1) for place in range(rank)], axis)


def _transpose(node: Node) -> Batch:
    return node.x.permuted(node.get("perm", list(range(node.x.rank))[::-1]))


def _part(x: Batch, axis: int, part: slice) -> Batch:
    x, (dim,) = x.along(axis)
    return x.holding(x.tensor[(*[slice(None)] * dim, part)])


def _joined(parts: list[Batch], axis: int) -> Batch:
    parts = [x.along(axis)[0] for x in aligned(parts)]
    return parts[0].holding(cat([x.tensor for x in parts], *parts[0].along(axis)[1]))


def _take(x: Batch, axis: int, places: list[int]) -> Batch:
    """The values at these places along an axis: a slice for each run of neighbours."""
    ends = [i for i in range(1, len(places)) if not places[i] or places[i] != places[i - 1] + 1]
    if len(ends) >= MAX_PARTS:
        raise ValueError(f"it may pick {MAX_PARTS} separate parts at most")
    runs = pairwise([0, *ends, len(places)])
    return _joined(
        [_part(x, axis, slice(places[a], places[b - 1] + 1 or None)) for a, b in runs], axis
    )


def _slice(node: Node) -> Batch:
    x = node.x
    for given, part in node.slices().items():
        axis, start, stop, step = range(x.rank)[given], part.start, part.stop, int(part.step)
        end = (node.file.batch or LARGEST) if axis == x.axis else LARGEST
        if isinstance(stop, Samples) or (not isinstance(stop, Size) and stop >= end):
            stop = None
        if step < 0:
            places = range(x.sizes[axis])[start:stop:step]
            x = _take(x, axis, list(places[: MAX_PARTS + 1]))
        elif isinstance(start, Size) or start or step > 1 or stop is not None:
            x = _part(x, axis, slice(start, stop, step))
    return x


def _split(node: Node) -> list[Batch]:
    x, axis = node.x, node.get("axis", 0)
    return [_part(x, axis, part) for part in node.parts(x.sizes[axis])]


def _gather(node: Node) -> Batch:
    x, indices, axis = node.x, fixed(node.array(1)), range(node.x.rank)[node.get("axis", 0)]
    if node.operator == "GatherND":  # as PyTorch writes x[:, [2, 1, 0]]
        if node.choice("batch_dims", 0) or indices.shape[-1] != 1:
            raise ValueError("it is supported only along one axis")
        indices = indices[..., 0]
    x.along(axis)
    node.file.spend(64 * indices.size)
    if max(int(indices.max()) + 1, -int(indices.min())) > x.sizes[axis]:
        raise ValueError(f"its indices reach past axis {axis} of {x}")
    y = _take(x, axis, indices.ravel().tolist())
    moved = y.axis and y.axis + (indices.ndim - 1) * (y.axis > axis)
    return y.reshaped((*y.sizes[:axis], *indices.shape, *y.sizes[axis + 1 :]), moved)


def _concatenate(node: Node) -> Batch:
    axis, like = node.get("axis"), next(x for x in node.inputs if isinstance(x, Batch))
    parts = []
    for index, part in enumerate(node.inputs):
        if not isinstance(part, Batch):
            if like.axis is not None:
                raise ValueError(f"joining a constant to {like} {MIXES}")
            weight = Tensor.of(node.weights(index))
            part = Batch(weight.expand(BATCH, *weight.shape), None, True).settled()
        parts.append(part)
    return _joined(parts, axis)


def _expanded(x: Batch, sizes: list[Any]) -> Batch:
    """`sizes` are for a batch of one."""
    x = x if value_of(sizes[0]) == 1 else x.as_whole()
    return x.holding(x.tensor.expand(BATCH, *sizes[not x.whole :]))


def _expand(node: Node) -> Batch:
    x = node.x.with_rank(len(given := node.argument("shape", 1)))
    given = [1] * (x.rank - len(given)) + given
    if x.axis is not None:
        if not isinstance(count := given[x.axis], Samples) and count not in (1, node.file.batch):
            raise ValueError(f"expanding {x} to {given} {MIXES}")
        given[x.axis] = 1
    # A 1 keeps the axis as it is. Only a traced size that is 1 now is compared, and so fixed.
    pairs = zip(given, x.sizes, strict=True)
    return _expanded(x, [old if value_of(new) == 1 and new == 1 else new for new, old in pairs])


def _tile(node: Node) -> Batch:
    x = node.x
    for axis, count in zip(range(x.rank), fixed(node.array(1)).tolist(), strict=True):
        if count != 1:
            x.along(axis)
            sizes, copies = list(x.sizes), _with_axes(x, [axis])
            copies = _expanded(copies, [*sizes[:axis], count, *sizes[axis:]])
            sizes[axis] *= count
            x = copies.reshaped(sizes, x.axis)
    return x


def _pad(node: Node) -> Batch:
    x, mode = node.x, node.choice("mode", *PAD_MODES)
    given, axes = node.argument("pads", 1), node.argument("axes", 3, range(x.rank))
    value = short(np.array(node.argument("value", 2, 0), np.float32).item())
    sides = zip(given[: len(axes)], given[len(axes) :], strict=True)
    pairs = {a: p for a, p in zip(axes, sides, strict=True) if holds_size(p) or p != (0, 0)}
    if not pairs:
        return x
    if mode != "constant" and min(given) < 0:
        raise ValueError(f"negative pads are not supported with mode={mode}")
    x, dims = x.along(*pairs)
    by_dim = dict(zip(dims, pairs.values(), strict=True))
    pad = tuple(side for dim in range(1, x.tensor.ndim)[::-1] for side in by_dim.get(dim, (0, 0)))
    if len(pad) == 6 and min(dims) > 1 and not (holds_size(pad) or value) and mode in PAD_LAYERS:
        return x.then(PAD_LAYERS[mode](pad[:4]))
    return x.holding(F.pad(x.tensor, pad, PAD_MODES[mode], value))


def _shuffle(node: Node) -> Batch:
    x, r = node.x.batch_first(), node.get("blocksize")
    spreads = node.operator == "DepthToSpace"
    layer = nn.PixelShuffle(r) if spreads else nn.PixelUnshuffle(r)
    if node.choice("mode", "DCR", "CRD") == "CRD":
        return x.then(layer)
    # The place within a block varies slowest along the channels, where PyTorch has it fastest.
    if spreads:
        return x.then(nn.ChannelShuffle(r * r)).then(layer)
    return x.then(layer).then(nn.ChannelShuffle(x.shape[1]))


OPERATORS: dict[str, Operator] = {
    "Concat": _concatenate,
    "DepthToSpace": _shuffle,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _shuffle,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": lambda node: _with_axes(node.x, node.argument("axes", 1)),
}
