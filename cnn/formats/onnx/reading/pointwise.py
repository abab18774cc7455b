"""Activations and arithmetic."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import cnn.nn as nn
from cnn.core.arrays import Array
from cnn.core.size import Size
from cnn.formats.onnx.reading.batch import Batch, aligned, reshape, reshaped_from
from cnn.formats.onnx.reading.node import Node, Operator, fixed, short
from cnn.graph.symbol import MIXES
from cnn.graph.tensor import Tensor
from cnn.nn.conv import Convolution

BINARY = {
    "Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Max": "maximum",
    "Min": "minimum", "PRelu": "prelu",
}  # fmt: skip
COMMUTING = ("add", "mul", "maximum", "minimum")
SELU = {"alpha": 1.6732632, "gamma": 1.050701}
MAX_CHANNELS = 2**12  # of a Normalize, whose numbers are arguments and not an array
ROUNDING = 4e-7  # how far apart two programs' float32 forms of one number may be


def combine(op: str, a: Any, b: Any) -> Batch:
    """A binary operator of the graph. One side may be a constant."""
    if isinstance(a, Batch) and isinstance(b, Batch):
        a, b = aligned([a, b])
        return a.holding(Tensor.combine(op, a.tensor, b.tensor))  # type: ignore[no-any-return]
    reflected = isinstance(b, Batch)
    x, constant = _against(*((b, a) if reflected else (a, b)))
    if isinstance(constant, np.ndarray):
        if (op in COMMUTING or not reflected) and (y := _as_layer(op, x, constant)):
            return y
        constant = short(constant.item()) if constant.size == 1 else constant
    sides = (constant, x.tensor) if reflected else (x.tensor, constant)
    return x.holding(Tensor.combine(op, *sides))


def _against(x: Batch, constant: Any) -> tuple[Batch, Any]:
    """`x`, and `constant` as a Size or with the axes of a traced sample."""
    constant = np.asarray(constant, getattr(constant, "dtype", np.float32))
    x = x.with_rank(constant.ndim)
    if constant.size == 1 and isinstance(size := constant.item(), Size):
        return x, size
    if (constant := fixed(constant)).dtype != np.float32:
        raise ValueError(f"its constant is {constant.dtype}, and only float32 is supported")
    constant = constant.reshape((1,) * (x.rank - constant.ndim) + constant.shape)
    if x.axis is not None and constant.shape[x.axis] != 1:
        raise ValueError(f"a constant of shape {constant.shape} against {x} {MIXES}")
    return (x.as_whole(), constant) if x.whole or len(constant) > 1 else (x, constant[0, ...])


def _is_along(axis: int, constant: Array, x: Batch) -> bool:
    """Whether `constant` has one value, or one for each place along that axis of a sample."""
    return x.tensor.ndim > 1 and constant.size == constant.shape[axis] in (
        1,
        x.tensor.node.shape[axis],
    )


def _as_layer(op: str, x: Batch, constant: Array) -> Batch | None:
    """Arithmetic with a constant, where one of our layers does it."""
    if op == "add" and (biased := _with_bias(x, constant)):
        return biased
    if op in ("maximum", "minimum") and constant.size == 1:
        return clip(x, **{"low" if op == "maximum" else "high": short(constant.item())})
    if x.whole or constant.size > MAX_CHANNELS or not _is_along(0, constant, x):
        return None
    if op == "prelu":
        layer = nn.PReLU(constant.size)
        layer.load_state_dict({"weight": constant.ravel()})
        return x.then(layer)
    if op not in ("add", "sub", "mul", "div") or x.tensor.node.op == "permute":
        return None  # after a permute, the channels are not along axis 1
    values = np.array([short(value) for value in constant.flat])
    mean = {"add": 0 - values, "sub": values}.get(op, np.zeros(1))
    std = {"mul": 1 / values, "div": values}.get(op, np.ones(1))
    if isinstance(first := x.layer, nn.Normalize) and first.std == (1,):
        x, mean = x.source, first.mean + mean
    if not (np.abs(mean).max() < 1e30 and std.min() > 1e-30 and std.max() < 1e30):
        return None
    return x.then(nn.Normalize(mean.tolist(), std.tolist()))


def _with_bias(x: Batch, constant: Array) -> Batch | None:
    """`x` with `constant` as the bias of the layer that made it, so that it is trained."""
    made = Batch(reshaped_from(x.tensor), x.axis)
    axis = -1 if isinstance(old := made.layer, nn.Linear) else 0
    if not isinstance(old, nn.Linear | Convolution) or old.config()["bias"]:
        return None
    outputs = made.tensor.node.shape[axis]
    if not _is_along(axis, constant, x) or x.tensor.node.shape[axis] != outputs:
        return None
    config: dict[str, Any] = old.config() | {"bias": True}
    layer = type(old)(**config)
    layer.weight = old.get_parameter("weight")
    layer.get_parameter("bias").assign(constant.ravel())
    y = made.source.then(layer).tensor
    return x.holding(y if made.tensor is x.tensor else reshape(y, x.sizes[not x.whole :]))


def _binary(node: Node) -> Batch:
    values = node.inputs
    if len(values) > 2:  # so that each step has a batch
        values = sorted(values, key=lambda value: not isinstance(value, Batch))
    return functools.reduce(functools.partial(combine, BINARY[node.operator]), values)  # type: ignore[no-any-return]


def clip(x: Batch, low: float = -math.inf, high: float = math.inf) -> Batch:
    if isinstance(x.layer, nn.ReLU) and low <= 0 <= high:
        x, low = x.source, 0
    if (low, high) == (-math.inf, math.inf):
        return x
    if low == 0 and high in (6, math.inf):
        return x.then(nn.ReLU6() if high == 6 else nn.ReLU())
    if math.isfinite(low + high):
        return x.then(nn.Hardtanh(min(low, high), high))
    return x.holding(x.tensor.clamp(min(low, high), high))


def _clip(node: Node) -> Batch:
    bounds = node.argument("min", 1, -math.inf), node.argument("max", 2, math.inf)
    return clip(node.x, *(short(np.array(bound, np.float32).item()) for bound in bounds))


def _hard_sigmoid(node: Node) -> Batch:
    x, alpha, beta = node.x, node.get("alpha", 0.2), node.get("beta", 0.5)
    if math.isclose(alpha, 1 / 6, rel_tol=ROUNDING) and beta == 0.5:
        return x.then(nn.Hardsigmoid())
    return x.holding(x.tensor * alpha + beta).then(nn.Hardtanh(0, 1))


def _selu(node: Node) -> Batch:
    alpha, gamma = (node.get(name, default) for name, default in SELU.items())
    return combine("mul", node.x.then(nn.ELU(alpha)), gamma)


def _swish(node: Node) -> Batch:
    x, alpha = node.x, node.get("alpha", 1)
    return x.then(nn.SiLU()) if alpha == 1 else x.holding(x.tensor * (x.tensor * alpha).sigmoid())


def _pow(node: Node) -> Batch:
    x, exponent = node.x, fixed(node.array(1))
    if exponent.size != 1:
        raise ValueError("it is supported only with one exponent")
    x = x.with_rank(exponent.ndim)
    return x.holding(x.tensor.pow(exponent.item()))


def _softmax(node: Node) -> Batch:
    kind = nn.Softmax if node.operator == "Softmax" else nn.LogSoftmax
    x, (dim,) = node.x.along(node.get("axis", -1 if node.file.opset >= 13 else 1))
    if node.file.opset >= 13 or dim == x.tensor.ndim - 1:
        return x.then(kind(dim))
    x.along(*range(dim - x.whole, x.rank))  # in older opsets it spans the later axes too
    rows = Batch(x.tensor.flatten(dim), 0).then(kind(dim))
    return x.holding(rows.tensor.reshape(x.tensor.shape))


def _dropout(node: Node) -> Batch:
    node.get("seed")  # of masks, which inference does not draw
    if node.argument("training_mode", 2):
        raise ValueError("training_mode=1 is not supported: call model.eval() before exporting")
    return node.x.then(nn.Dropout(short(node.argument("ratio", 1, 0.5))))


def _cast(node: Node) -> Any:
    node.get("saturate"), node.get("round_mode")  # of 8-bit floats
    node.choice("to", onnx.TensorProto.FLOAT)
    if getattr(node.inputs[-1], "dtype", np.float32) != np.float32:
        raise ValueError("only float32 is supported")
    return node.inputs[0]


def _layer(kind: Callable[[], nn.Layer]) -> Operator:
    return lambda node: node.x.then(kind())


def _function(function: Callable[[Tensor], Tensor]) -> Operator:
    return lambda node: node.x.holding(function(node.x.tensor))


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(BINARY, _binary),
    "Abs": _function(Tensor.abs),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": lambda node: node.x.then(nn.ELU(node.get("alpha", 1))),
    "Exp": _function(Tensor.exp),
    "Gelu": lambda node: node.x.then(nn.GELU(node.choice("approximate", "none", "tanh"))),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _layer(nn.Hardswish),
    "Identity": lambda node: node.x,
    "LeakyRelu": lambda node: node.x.then(nn.LeakyReLU(node.get("alpha", 0.01))),
    "Log": _function(Tensor.log),
    "LogSoftmax": _softmax,
    "Mish": _layer(nn.Mish),
    "Neg": _function(Tensor.neg),
    "Pow": _pow,
    "Reciprocal": _function(lambda x: 1 / x),
    "Relu": _layer(nn.ReLU),
    "Selu": _selu,
    "Sigmoid": _layer(nn.Sigmoid),
    "Softmax": _softmax,
    "Softplus": _layer(nn.Softplus),
    "Sqrt": _function(Tensor.sqrt),
    "Swish": _swish,
    "Tanh": _layer(nn.Tanh),
}
