"""What each supported operator does to a flow."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import cnn
from cnn.core.arguments import LARGEST
from cnn.core.arrays import Array
from cnn.formats.onnx import windows
from cnn.formats.onnx.flow import Flow
from cnn.formats.onnx.node import BATCH, Node, short


def _loaded(layer: cnn.Layer, **arrays: Array | None) -> cnn.Layer:
    layer.load_state_dict({key: array for key, array in arrays.items() if array is not None})
    return layer


def _linear(node: Node) -> Flow:
    x, weight, bias = node.x, node.weights(1), node.weights(2)
    node.choice("transA", 0)
    if len(x.shape) != 1 or weight.ndim != 2:
        raise ValueError(f"only rows times a matrix are supported, not {x.shape} × {weight.shape}")
    weight = (weight if node.get("transB") else weight.T) * node.get("alpha", 1)
    beta = node.get("beta", 1)
    if bias is not None:
        bias = np.broadcast_to(_per_channel(bias, 1), len(weight)) * beta
    layer = cnn.Linear(weight.shape[1], weight.shape[0], bias is not None)
    return x.then(_loaded(layer, weight=weight, bias=bias))


def _norm(x: Flow, arrays: list[Array], eps: float, momentum: float = 0.1) -> cnn.Layer:
    kind = cnn.BatchNorm2d if len(x.shape) == 3 else cnn.BatchNorm1d
    state = dict(zip(("weight", "bias", "running_mean", "running_var"), arrays, strict=True))
    return _loaded(kind(arrays[0].size, eps, momentum), **state, num_batches_tracked=np.array(0))


def _batch_norm(node: Node) -> Flow:
    node.choice("training_mode", 0)
    node.choice("spatial", 1)
    arrays = [node.weights(index) for index in range(1, 5)]
    momentum = round(1 - node.get("momentum", 0.9), 7)  # ONNX names the share that is kept
    return node.x.then(_norm(node.x, arrays, node.get("epsilon", 1e-5), momentum))


def _per_channel(constant: Array, axes: int) -> Array:
    """The values of a constant that is broadcast against samples with so many `axes`."""
    shape = (1,) * (axes + 1 - constant.ndim) + constant.shape
    if len(shape) > axes + 1 or math.prod(shape[:1] + shape[2:]) != 1:
        raise ValueError(
            f"a constant of shape {constant.shape} is not supported: only one value, or one for "
            "each channel"
        )
    return constant.reshape(-1)


def _arithmetic(node: Node) -> Flow:
    flows = [value for value in node.inputs if isinstance(value, Flow)]
    operator = "Add" if node.operator == "Sum" else node.operator
    if operator == "Add" and len(flows) == len(node.inputs):
        return functools.reduce(Flow.plus, flows)
    constant_first = node.inputs[0] is not flows[0]
    if len(flows) > 1 or len(node.inputs) > 2 or (constant_first and operator == "Div"):
        raise ValueError("it is supported only to add branches, or to shift or scale by a constant")
    x = flows[0]
    values = _per_channel(node.weights(0 if constant_first else 1), len(x.shape))
    if operator in ("Mul", "Div"):
        return _scaled(x, values, divide=operator == "Div")
    if operator == "Sub" and constant_first:
        return _shifted(_scaled(x, np.array([-1.0]), divide=False), values)
    return _shifted(x, values if operator == "Add" else -values)


def _shifted(x: Flow, shift: Array) -> Flow:
    last = x.last
    if isinstance(last, cnn.Linear | cnn.Conv2d) and not last.config()["bias"]:
        config: dict[str, Any] = last.config() | {"bias": True}
        bias = np.broadcast_to(shift, x.shape[0])
        return x.with_last(_loaded(type(last)(**config), weight=last.weight, bias=bias))
    return x.then(cnn.Normalize([short(0 - value) for value in shift], 1))


def _scaled(x: Flow, values: Array, divide: bool) -> Flow:
    if (values > 0).all():
        std = [short(value) if divide else 1 / short(value) for value in values]
        if isinstance(x.last, cnn.Normalize) and x.last.std == (1,):
            return x.with_last(cnn.Normalize(x.last.mean, std))
        return x.then(cnn.Normalize(0, std))
    # Normalize divides by positive numbers only, but a frozen batch norm scales by any.
    scale = np.broadcast_to(1 / values if divide else values, x.shape[0])
    zeros = np.zeros(len(scale))
    layer = _norm(x, [scale, zeros, zeros, zeros + 1], eps=0)
    layer.frozen = True
    return x.then(layer)


def _clip(node: Node) -> Flow:
    low, high = -math.inf, math.inf
    if node.operator == "Clip":
        x, low, high = node.x, node.argument("min", 1, low), node.argument("max", 2, high)
    else:
        node.inputs.sort(key=lambda value: not isinstance(value, Flow))
        x, bound = node.x, node.weights(1, np.zeros(0))
        if len(node.inputs) != 2 or bound.size != 1 or bound.ndim > len(x.shape) + 1:
            raise ValueError("it is supported only against one number")
        low, high = (bound, high) if node.operator == "Max" else (low, bound)
    bounds = np.array(low).item(), np.array(high).item()
    if bounds == (-math.inf, math.inf):
        return x
    if bounds == (0, math.inf):
        return x.then(cnn.ReLU())
    if bounds[0] <= 0 and bounds[1] == 6 and isinstance(x.last, cnn.ReLU):
        return x.with_last(cnn.ReLU6())
    if bounds == (0, 6):
        return x.then(cnn.ReLU6())
    raise ValueError("min={}, max={} is not supported, only ReLU's and ReLU6's".format(*bounds))


def _swish(node: Node) -> Flow:
    node.choice("alpha", 1)
    return node.x.then(cnn.SiLU())


def _softmax(node: Node) -> Flow:
    x, axis = node.x, node.get("axis", -1 if node.opset >= 13 else 1)
    with_later_axes = node.opset < 13 and math.prod(x.shape[1:]) > 1
    if axis not in (1, -len(x.shape)) or with_later_axes:
        raise ValueError(f"axis={axis} is not supported: only a softmax across channels is")
    return x.then(cnn.Softmax(1))


def _dropout(node: Node) -> Flow:
    node.get("seed")  # of masks, which inference does not draw
    if node.argument("training_mode", 2):
        raise ValueError("training_mode=1 is not supported: call model.eval() before exporting")
    return node.x.then(cnn.Dropout(short(node.argument("ratio", 1, 0.5))))


def _cast(node: Node) -> Flow:
    node.get("saturate"), node.get("round_mode")  # of 8-bit floats
    node.choice("to", onnx.TensorProto.FLOAT)
    if getattr(node.inputs[-1], "dtype", np.float32) != np.float32:
        raise ValueError("only float32 is supported")
    del node.inputs[1:]
    return node.x


def _flatten(node: Node) -> Flow:
    node.choice("axis", 1, -len(node.x.shape))
    return node.x.viewed((math.prod(node.x.shape),))


def _reshape(node: Node) -> Flow:
    x, given = node.x, node.argument("shape", 1)
    sizes, values = list(given), math.prod(x.shape)
    if not node.get("allowzero"):
        sizes = [(BATCH, *x.shape)[i] if size == 0 else size for i, size in enumerate(sizes)]
    first, *rest = sizes or [0]
    if first in (BATCH, x.batch, -1) and BATCH not in rest:
        if first != -1 and rest.count(-1) == 1 and 0 not in rest:
            rest[rest.index(-1)] = values // -math.prod(rest)
        if math.prod(rest) == values and min(rest, default=1) > 0:
            return x.viewed(tuple(rest))
    shown = ", ".join("batch" if size is BATCH else str(size) for size in given)
    raise ValueError(f"shape=[{shown}] is not supported: it mixes samples of shape {x.shape}")


def _squeeze(node: Node) -> Flow:
    x, given = node.x, node.argument("axes", 1)
    if given is None:
        given = [axis for axis, size in enumerate((x.batch, *x.shape)) if size == 1]
    rank = 1 + len(x.shape) + len(given) * (node.operator == "Unsqueeze")
    axes = sorted(range(rank)[axis] for axis in given)
    sizes = [0, *x.shape]
    if node.operator == "Unsqueeze":
        for axis in axes:
            sizes.insert(axis, 1)
    else:
        sizes = [size for axis, size in enumerate(sizes) if axis not in axes]
    if 0 in axes or math.prod(sizes[1:]) != math.prod(x.shape):
        raise ValueError(f"axes={given} is not supported: the batch must stay the first axis")
    return x.viewed(tuple(sizes[1:]))


def _slice(node: Node) -> Flow:
    """Exporters write one for the colons in `x[:, :, None, None]`."""
    sizes = (node.x.batch or LARGEST, *node.x.shape)
    for axis, part in node.slices().items():
        if range(sizes[axis])[part] != range(sizes[axis]):
            raise ValueError(f"taking a part of axis {axis} is not supported")
    return node.x


OPERATORS: dict[str, Callable[[Node], Flow]] = {
    "BatchNormalization": _batch_norm,
    "Conv": windows.convolution,
    "Dropout": _dropout,
    "Flatten": _flatten,
    "Gelu": lambda node: node.x.then(cnn.GELU(node.choice("approximate", "none", "tanh"))),
    "Identity": lambda node: node.x,
    "LeakyRelu": lambda node: node.x.then(cnn.LeakyReLU(node.get("alpha", 0.01))),
    "Pad": windows.pad,
    "Relu": lambda node: node.x.then(cnn.ReLU()),
    "Reshape": _reshape,
    "Sigmoid": lambda node: node.x.then(cnn.Sigmoid()),
    "Slice": _slice,
    "Softmax": _softmax,
    "Swish": _swish,
    "Tanh": lambda node: node.x.then(cnn.Tanh()),
    **dict.fromkeys(("Add", "Sum", "Sub", "Mul", "Div"), _arithmetic),
    **dict.fromkeys(("AveragePool", "MaxPool"), windows.pool),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Clip", "Min", "Max"), _clip),
    **dict.fromkeys(("Gemm", "MatMul"), _linear),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), windows.reduction),
    **dict.fromkeys(("ReduceMean", "ReduceMax"), windows.reduction),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _squeeze),
}
