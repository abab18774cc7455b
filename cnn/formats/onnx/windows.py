"""Convolutions and pools from ONNX, which has more ways to pad than the layers have.

Windows are fixed by their size and step, the padding before the first, and their count. A layer
that agrees on those is exact, whatever the padding after the last.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cnn.core.arguments import Pair, pair
from cnn.formats.onnx.flow import Flow, Padding
from cnn.formats.onnx.node import Node
from cnn.nn import AdaptiveAvgPool2d, AvgPool2d, Conv2d, MaxPool2d, ReLU, ReLU6


class Windows:
    """Where a node's windows lie, counting a `Pad` before it. Arrays hold (height, width)."""

    def __init__(self, node: Node, kernel: Any, ceil_mode: bool = False) -> None:
        x = node.x
        if len(x.shape) != 3:
            raise ValueError(f"only 2D images are supported, not samples of shape {x.shape}")
        self.kernel = pair("kernel_shape", kernel)
        self.stride = pair("strides", node.get("strides", 1))
        self.dilation = pair("dilations", node.get("dilations", 1))
        size, stride = np.array(x.shape[1:]), np.array(self.stride)
        reach = np.multiply(self.dilation, np.subtract(self.kernel, 1)) + 1
        mode = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        pads = node.get("pads", [0] * 4)
        if len(pads) != 4 or min(pads) < 0 or (mode != "NOTSET" and any(pads)):
            raise ValueError(f"pads={pads} is not supported with auto_pad={mode}")
        before, after = np.array(pads[:2]), np.array(pads[2:])
        if mode.startswith("SAME"):
            total = np.maximum((-(-size // stride) - 1) * stride + reach - size, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        self.ceil_mode = ceil_mode and mode == "NOTSET"
        self.has_own_padding = bool((before + after).any())
        counts = (size + before + after - reach + (stride - 1) * self.ceil_mode) // stride + 1
        counts -= self.ceil_mode & ((counts - 1) * stride >= size + before)
        self.counts: Pair = tuple(counts.tolist())
        self.x, self.pad_value = x, None
        if x.padding:
            before, after = before + x.padding.before, after + x.padding.after
            self.x = replace(x, shape=x.shapes[-1], padding=None)
            self.pad_value = x.padding.value
        self.before: Pair = tuple(before.tolist())
        self.after: Pair = tuple(after.tolist())

    def check_pad_value(self, *harmless: float) -> None:
        if self.pad_value not in (None, *harmless):
            raise ValueError(
                f"a Pad with constant_value={self.pad_value} before it is not supported"
            )

    def fits(self, layer: Conv2d | MaxPool2d | AvgPool2d) -> bool:
        try:
            return layer.output_shape(self.x.shape)[1:] == self.counts
        except ValueError:
            return False

    def refusal(self) -> ValueError:
        return ValueError(
            f"pads={[*self.before, *self.after]} is not supported for kernel_shape="
            f"{list(self.kernel)} on samples of shape {self.x.shape}"
        )


def pad(node: Node) -> Flow:
    x, rank = node.x.plain(), len(node.x.shape) + 1
    node.choice("mode", "constant")
    given, value = node.argument("pads", 1), np.array(node.argument("value", 2, 0)).item()
    pads = np.zeros((2, rank), np.int64)
    pads[:, node.argument("axes", 3, slice(None))] = np.reshape(given, (2, -1))
    if not pads.any():
        return x
    if rank != 4 or pads[:, :2].any() or pads.min() < 0:
        raise ValueError(f"pads={given} is not supported: only an image's edges can be padded")
    (top, left), (bottom, right) = pads[:, 2:].tolist()
    shape = (x.shape[0], top + x.shape[1] + bottom, left + x.shape[2] + right)
    return replace(x, shape=shape, padding=Padding((top, left), (bottom, right), value))


def convolution(node: Node) -> Flow:
    weight, bias, groups = node.weights(1), node.weights(2), node.get("group", 1)
    kernel = node.choice("kernel_shape", list(weight.shape[2:]))
    windows = Windows(node, kernel)
    windows.check_pad_value(0)
    x, channels = windows.x, (weight.shape[1] * groups, weight.shape[0])
    paddings: list[Any] = [windows.before, "same"]
    for padding in paddings:
        steps = windows.stride, padding, windows.dilation
        layer = Conv2d(*channels, windows.kernel, *steps, groups=groups, bias=bias is not None)
        if padding == windows.after:
            layer.output_shape(x.shape)  # for its message, since the padding is not at fault
        if windows.fits(layer) and windows.before == tuple(
            layer._axis(axis, size).before for axis, size in enumerate(x.shape[1:])
        ):
            layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
            return x.then(layer)
    raise windows.refusal()


def pool(node: Node) -> Flow:
    windows = Windows(node, node.get("kernel_shape"), bool(node.get("ceil_mode")))
    kind: type[MaxPool2d | AvgPool2d]
    options: dict[str, Any]
    ceil_modes = [windows.ceil_mode, not windows.ceil_mode]
    if node.operator == "MaxPool":
        node.get("storage_order")  # of the indices, which are refused if used
        windows.check_pad_value(-math.inf, *[0] * isinstance(windows.x.last, ReLU | ReLU6))
        kind, options = MaxPool2d, {"dilation": windows.dilation}
    else:
        windows.check_pad_value(0)
        if windows.dilation != (1, 1):
            raise ValueError(f"dilations={list(windows.dilation)} is not supported")
        counted = bool(node.get("count_include_pad"))
        if windows.pad_value is not None:
            if windows.has_own_padding and not counted:
                raise ValueError("count_include_pad=0 is not supported after a Pad")
            counted = True
        if counted:  # the divisors depend on the padding after the last window too
            if windows.before != windows.after:
                raise windows.refusal()
            ceil_modes.pop()
        kind, options = AvgPool2d, {"count_include_pad": counted}
    if all(2 * pad <= size for pad, size in zip(windows.before, windows.kernel, strict=True)):
        for ceil_mode in ceil_modes:
            window = windows.kernel, windows.stride, windows.before
            if windows.fits(layer := kind(*window, ceil_mode=ceil_mode, **options)):
                return windows.x.then(layer)
    raise windows.refusal()


def reduction(node: Node) -> Flow:
    """A mean or maximum over the height, the width or both."""
    x, rank = node.x, len(node.x.shape) + 1
    if node.operator.startswith("Global"):
        given, keep = list(range(2, rank)), True
    else:
        given, keep = node.argument("axes", 1) or [], node.get("keepdims", 1)
        if node.get("noop_with_empty_axes") and not given:
            return x
    axes = {range(rank)[axis] - 1 for axis in given}  # of a sample
    images = x.unviewed()
    whole = axes == set(range(1, rank - 1)) and x.shape[:1] == images.shape[:1]
    if len(images.shape) != 3 or min(axes, default=0) < 1 or not (whole or x.shape == images.shape):
        raise ValueError(f"axes={given} is not supported: only an image's height and width are")
    reduced = [whole or axis in axes for axis in (1, 2)]
    if "Max" in node.operator:
        kernel = [size if gone else 1 for size, gone in zip(images.shape[1:], reduced, strict=True)]
        y = images.then(MaxPool2d(kernel))
    else:
        y = images.then(AdaptiveAvgPool2d([1 if gone else None for gone in reduced]))
    kept = [1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes]
    return y.viewed(tuple(kept))
