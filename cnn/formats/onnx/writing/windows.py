"""Convolutions, pools and interpolation as ONNX nodes that are right at every image size."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto

from cnn.core.size import Size, holds_size
from cnn.formats.onnx.padding import ceil_padding, same_padding
from cnn.formats.onnx.writing.builder import Builder
from cnn.formats.onnx.writing.freedom import covers_image
from cnn.graph.node import Node
from cnn.graph.windows import reach

GLOBAL = {"avg": "GlobalAveragePool", "max": "GlobalMaxPool"}


def pads(padding: Any) -> list[Any]:
    """ONNX's order: all that comes before, then all that comes after."""
    return [pair[side] for side in (0, 1) for pair in padding]


def _padded(out: Builder, x: str, padding: Any, value: float = 0) -> str:
    return out.node("Pad", x, out.sizes(pads([(0, 0), (0, 0), *padding])), out.constant(value))


def convolution(out: Builder, node: Node, x: str) -> str:
    given, spans = node.arguments, reach(node)
    attributes = {
        "kernel_shape": node.weights["weight"].shape[2:],
        "strides": given["stride"],
        "dilations": given["dilation"],
        "group": given["groups"],
    }
    if (padding := given["padding"]) == "same":
        padding = tuple(map(same_padding, out.shape(node.inputs[0])[1:], spans, given["stride"]))
    if not holds_size(padding):
        attributes["pads"] = pads(padding)
    elif max(given["dilation"]) == 1 and min(spans) >= max(given["stride"]):
        attributes["auto_pad"] = "SAME_UPPER"
    else:  # where runtimes refuse auto_pad, or differ
        x = _padded(out, x, padding)
    weights = *out.weight(node, "weight"), *out.weight(node, "bias")
    if node.op == "conv":
        return out.node("Conv", x, *weights, **attributes)
    # ONNX Runtime takes no output_padding as large as the stride, but a pixel of zeros adds that.
    pixels, extra = np.divmod(given["output_padding"], given["stride"])
    if pixels.any():
        x = _padded(out, x, [(0, count) for count in pixels])
    return out.node("ConvTranspose", x, *weights, output_padding=extra.tolist(), **attributes)


def pool(out: Builder, node: Node, x: str) -> str:
    """Runtimes read `ceil_mode` differently, so its padding is spelled out."""
    if covers_image(node):
        return out.node(GLOBAL[node.op[:3]], x)
    given, kernel = node.arguments, node.arguments["kernel_size"]
    padding = declared = [(pad, pad) for pad in given["padding"]]
    if given["ceil_mode"]:
        padding = list(map(ceil_padding, declared, reach(node), given["stride"]))
    window = {"kernel_shape": kernel, "strides": given["stride"]}
    if node.op == "max_pool":
        if any(after >= size for (_, after), size in zip(padding, kernel, strict=True)):
            x, padding = _padded(out, x, padding, -math.inf), [(0, 0)] * len(kernel)
        return out.node("MaxPool", x, dilations=given["dilation"], pads=pads(padding), **window)
    divisor = given["divisor_override"]
    counted = bool(divisor or given["count_include_pad"])
    if counted and not divisor and padding != declared:  # the overhang never counts
        x, counted = _padded(out, x, declared) if np.any(declared) else x, False
        padding = (np.array(padding) - declared).tolist()
    y = out.node("AveragePool", x, count_include_pad=int(counted), pads=pads(padding), **window)
    return out.node("Mul", y, out.constant(math.prod(kernel) / divisor)) if divisor else y


def adaptive_pool(out: Builder, node: Node, x: str) -> str:
    kind, sizes = node.op.split("_")[1], out.shape(node.inputs[0])[1:]
    wanted = [(axis, n) for axis, n in enumerate(out.given(node, "output_size")) if n is not None]
    if len(wanted) == len(sizes) and all(not isinstance(n, Size) and n == 1 for _, n in wanted):
        return out.node(GLOBAL[kind], x)
    kernel = [1] * len(sizes)
    for axis, count in wanted:
        if not holds_size((sizes[axis], count)) and sizes[axis] % count == 0:
            kernel[axis] = sizes[axis] // count
        elif not isinstance(count, Size) and count == 1:
            x = out.node("ReduceMean" if kind == "avg" else "ReduceMax", x, out.sizes([axis + 2]))
        else:
            along = _means if kind == "avg" else _maxima
            x = along(out, x, axis - len(sizes), sizes[axis], count)
    operator = "AveragePool" if kind == "avg" else "MaxPool"
    return out.node(operator, x, kernel_shape=kernel, strides=kernel) if max(kernel) > 1 else x


def _windows(out: Builder, size: Any, count: Any) -> tuple[str, str]:
    """Where each window of an adaptive pool starts and stops, as columns."""
    column = out.node("Unsqueeze", out.count(count), out.sizes([1]))
    scaled, divisor = out.node("Mul", column, out.sizes([size])), out.sizes([count])
    end = out.node("Add", scaled, out.sizes([size + count - 1]))
    return out.node("Div", scaled, divisor), out.node("Div", end, divisor)


def _means(out: Builder, x: str, axis: int, size: Any, count: Any) -> str:
    """ONNX has no pool of uneven windows, but along one axis their means are a matrix."""
    (start, stop), places = _windows(out, size, count), out.count(size)
    inside = out.node("And", out.node("LessOrEqual", start, places), out.node("Less", places, stop))
    members, lengths = (
        out.node("Cast", one, to=TensorProto.FLOAT)
        for one in (inside, out.node("Sub", stop, start))
    )
    matrix = out.node("Div", members, lengths)
    if axis == -1:
        return out.node("MatMul", x, out.node("Transpose", matrix))
    return out.node("MatMul", matrix, x)


def _maxima(out: Builder, x: str, axis: int, size: Any, count: Any) -> str:
    """Each window is gathered, with its last pixel repeated to make up the longest's length."""
    start, stop = _windows(out, size, count)
    places = out.node("Add", start, out.count(size // count + 2))
    places = out.node("Min", places, out.node("Sub", stop, out.sizes([1])))
    windows = out.node("Gather", x, places, axis=axis)
    return out.node("ReduceMax", windows, out.sizes([axis]), keepdims=0)


def interpolate(out: Builder, node: Node, x: str) -> str:
    given, (_, *sizes) = node.arguments, out.shape(node.inputs[0])
    scales, mode = given["scale_factor"], given["mode"]
    wanted = out.given(node, "size") or [
        math.floor(size * scale) for size, scale in zip(sizes, scales, strict=True)
    ]
    if not scales and not holds_size((*sizes, *wanted)) and not np.mod(wanted, sizes).any():
        scales = np.divide(wanted, sizes).tolist()
    are_whole = bool(scales) and all(scale in range(1, 9) or scale in (16, 32) for scale in scales)
    if mode != "linear" and not are_whole:
        for axis, (old, new) in enumerate(zip(sizes, wanted, strict=True)):
            step = 1 / scales[axis] if scales else old / new
            x = out.node("Gather", x, _nearest(out, mode, old, new, step), axis=axis + 2)
        return x
    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if mode == "linear":
        places = "align_corners" if given["align_corners"] else "half_pixel"
        rule = {"coordinate_transformation_mode": places, "mode": "linear"}
    if are_whole or (scales and not given["align_corners"]):
        return out.node("Resize", x, "", out.constant([1, 1, *scales]), **rule)
    target = out.node("Concat", out.node("Shape", x, end=2), out.sizes(wanted), axis=0)
    return out.node("Resize", x, "", "", target, **rule)


def _nearest(out: Builder, mode: str, old: Any, new: Any, step: Any) -> str:
    """The pixel that each output takes. Resize would round otherwise, and take some neighbours."""
    places = out.count(new, np.float32)
    if mode == "nearest-exact":
        places = out.node("Add", places, out.constant(0.5))
    places = out.node("Floor", out.node("Mul", places, out.number(step, np.float32)))
    return out.node("Min", out.node("Cast", places, to=TensorProto.INT64), out.sizes([old - 1]))
