"""Convolutions, pools and reductions. ONNX has more ways to pad them than the layers have."""

import math
from typing import Any

import numpy as np

import cnn.nn as nn
from cnn.core.arguments import Shape, window_sizes
from cnn.core.size import holds_size, value_of
from cnn.formats.onnx.padding import ceil_padding, same_padding
from cnn.formats.onnx.reading.batch import Batch
from cnn.formats.onnx.reading.node import Node, Operator
from cnn.formats.onnx.reading.weighted import loaded
from cnn.graph import trace
from cnn.graph.tensor import Tensor

Padding = tuple[tuple[Any, Any], ...]  # (before, after) for each spatial axis

REDUCTIONS: dict[str, Any] = {
    "GlobalAveragePool": Tensor.mean,
    "GlobalMaxPool": Tensor.amax,
    "ReduceL2": lambda x, dims, keep: x.norm(2, dims, keep),
    "ReduceMax": Tensor.amax,
    "ReduceMean": Tensor.mean,
    "ReduceMin": Tensor.amin,
    "ReduceSum": Tensor.sum,
}


class Windows:
    """A node's attributes, with a number for each spatial axis."""

    def __init__(self, node: Node, kernel: Any) -> None:
        self.x = node.x.batch_first()
        if (axes := self.x.rank - 2) not in (1, 2):
            raise ValueError(f"only 1-D and 2-D samples are supported, not {self.x}")
        self.axes, self.kernel = axes, window_sizes("kernel_shape", kernel, axes)
        self.stride, self.dilation = (
            window_sizes(name, node.get(name, 1), axes) for name in ("strides", "dilations")
        )
        self.reach = tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))
        self.mode = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        pads = node.get("pads", [0] * 2 * axes)
        if len(pads) != 2 * axes or min(pads) < 0 or (self.mode != "NOTSET" and any(pads)):
            raise ValueError(f"pads={pads} is not supported with auto_pad={self.mode}")
        self.padding: Padding = tuple(zip(pads[:axes], pads[axes:], strict=True))
        if self.mode.startswith("SAME"):
            sizes = self.x.shape if node.file.fixes_sizes else self.x.sizes
            pairs = map(same_padding, sizes[2:], self.reach, self.stride)
            self.padding = tuple(p[::-1] if self.mode == "SAME_LOWER" else p for p in pairs)

    def kind(self, name: str) -> Any:
        return getattr(nn, f"{name}{self.axes}d")


def _pad(x: Tensor, padding: Padding, value: float = 0) -> Tensor:
    amounts = ((0, 0), *padding)
    if not holds_size(amounts) and not np.any(amounts):
        return x
    return x.emit("pad", padding=amounts, mode="constant", value=value)


def _argument(padding: Padding) -> Any:
    """As a layer takes it."""
    is_even = all(before == after for before, after in padding)
    return tuple(before for before, _ in padding) if is_even else padding


def _convolution(node: Node) -> Batch:
    weight, bias, groups = node.weights(1), node.weights(2), node.get("group", 1)
    windows = Windows(node, node.choice("kernel_shape", list(weight.shape[2:])))
    x, padding = windows.x, windows.padding
    if windows.mode == "SAME_UPPER":
        given: Any = "same"
    elif holds_size(padding):
        x, given = x.holding(_pad(x.tensor, padding)), 0
    elif isinstance(x.layer, nn.ZeroPad2d) and min(x.layer.padding) >= 0:
        total = np.reshape(x.layer.padding, (2, 2))[::-1] + padding
        x, given = x.source, _argument(total.tolist())
    else:
        given = _argument(padding)
    channels = weight.shape[1] * groups, weight.shape[0]
    sizes = windows.kernel, windows.stride, given, windows.dilation
    layer = windows.kind("Conv")(*channels, *sizes, groups, bias is not None)
    return x.then(loaded(layer, weight=weight, bias=bias))


def _transposed_convolution(node: Node) -> Batch:
    weight, bias, groups = node.weights(1), node.weights(2), node.get("group", 1)
    windows = Windows(node, node.choice("kernel_shape", list(weight.shape[2:])))
    x, stride, padding = windows.x, np.array(windows.stride), windows.padding
    extra = np.array(window_sizes("output_padding", node.get("output_padding", 0), len(stride), 0))
    wanted = node.get("output_shape")
    if wanted or windows.mode.startswith("SAME"):
        total = windows.reach + extra - stride  # what to crop, for `stride` times the input
        if wanted:
            total += stride * [*map(int, x.sizes[2:])] - wanted[-len(stride) :]
        if (total < 0).any() and (total.min() < -1 or not wanted):
            raise ValueError("an output that is larger than its windows reach is not supported")
        extra, total = extra + (total < 0), np.maximum(total, 0)
        before = (total + (windows.mode != "SAME_UPPER")) // 2
        padding = tuple(zip(before.tolist(), (total - before).tolist(), strict=True))
    channels = weight.shape[0], weight.shape[1] * groups
    sizes = windows.kernel, windows.stride, _argument(padding), extra.tolist()
    layer = windows.kind("ConvTranspose")(
        *channels, *sizes, groups, bias is not None, windows.dilation
    )
    return x.then(loaded(layer, weight=weight, bias=bias))


def _pool(node: Node) -> Batch:
    windows, ceil_mode = Windows(node, node.get("kernel_shape")), bool(node.get("ceil_mode"))
    x, declared, largest = windows.x, windows.padding, node.operator == "MaxPool"
    for size, kernel, sides in zip(x.sizes[2:], windows.kernel, declared, strict=True):
        if node.file.fixes_sizes and value_of(size) == kernel > 1 and not any(sides):
            int(size)  # the exporter may have made a global pool into one of this input's size
    if largest:
        node.get("storage_order")  # of the indices, which are refused if used
        kind, options = windows.kind("MaxPool"), dict[str, Any](dilation=windows.dilation)
    elif max(windows.dilation) > 1:
        raise ValueError(f"dilations={list(windows.dilation)} is not supported")
    else:
        counted = bool(node.get("count_include_pad"))
        kind, options = windows.kind("AvgPool"), {"count_include_pad": counted}
    counts_padding = options.get("count_include_pad")

    def to_ceiling(padding: Any) -> Padding:
        return tuple(map(ceil_padding, padding, windows.reach, windows.stride))

    # The padding that gives the same windows without ceil_mode. With SAME, they always fit.
    padding = to_ceiling(declared) if ceil_mode and "SAME" not in windows.mode else declared
    if not holds_size(padding):
        before: Shape = tuple(first for first, _ in padding)
        even = tuple(zip(before, before, strict=True))
        fits = all(2 * pad <= size for pad, size in zip(before, windows.kernel, strict=True))
        if (
            fits
            and padding in (even, to_ceiling(even))
            and (declared == even or not counts_padding)
        ):
            sizes = windows.kernel, windows.stride, before
            return x.then(kind(*sizes, ceil_mode=padding != even, **options))

    def pooled(padded: Tensor) -> Tensor:
        return x.holding(padded).then(kind(windows.kernel, windows.stride, **options)).tensor

    y = pooled(_pad(x.tensor, padding, -math.inf if largest else 0))
    if largest or (counts_padding and padding is declared):
        return x.holding(y)
    # The same pool over ones gives the share of each window that counts.
    ones = trace.active().emit("constant", (), {}, {"value": 1.0, "rank": x.rank - 1})
    counted_area = Tensor(ones).expand(-1, 1, *x.sizes[2:])
    if counts_padding:
        counted_area = _pad(counted_area, declared, 1)
        padding = tuple((0, a[1] - b[1]) for a, b in zip(padding, declared, strict=True))
    return x.holding(y / pooled(_pad(counted_area, padding)))


def _reduction(node: Node) -> Batch:
    x, spatial = node.x, list(range(2, node.x.rank))
    if node.operator.startswith("Global"):
        axes, keep = spatial, True
    else:
        every = [] if node.get("noop_with_empty_axes") else list(range(x.rank))
        axes, keep = node.argument("axes", 1) or every, node.get("keepdims", 1)
    x, dims = x.along(*axes)
    name = {Tensor.mean: "Avg", Tensor.amax: "Max"}.get(function := REDUCTIONS[node.operator])
    is_image = not x.whole and x.rank in (3, 4) and x.tensor.node.op != "permute"
    if name and is_image and dims and min(dims) > 1:
        kind = getattr(nn, f"Adaptive{name}Pool{len(spatial)}d")
        y = x.then(kind([1 if dim in dims else None for dim in spatial]))
    else:
        y = x.holding(function(x.tensor, dims, True)) if dims or not name else x
    return y if keep else y.without(axes)


OPERATORS: dict[str, Operator] = {
    "AveragePool": _pool,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _pool,
    **dict.fromkeys(REDUCTIONS, _reduction),
}
