"""Layers that exporters spell out in several nodes.

As one layer, an activation can be fused into the convolution before it. GELU could not be read
otherwise, since the graph has no error function.

A pattern is `X` for the activation's input, a number for that constant, a tuple for an operator
and its operands, or a list of alternatives. A layer's class stands for a node that became one.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx

import cnn.nn as nn
from cnn.formats.onnx.reading.batch import Batch
from cnn.formats.onnx.reading.pointwise import ROUNDING

X = "x"
SWAP = [1, 0, 2, 3]


def _over(value: Any, divisor: float) -> list[Any]:
    return [("Div", value, divisor), ("Mul", value, 1 / divisor)]


def _x_times(gate: Any, divisor: float) -> list[Any]:
    """x * gate / divisor, in any order."""
    return [
        *_over(("Mul", X, gate), divisor),
        ("Mul", X, _over(gate, divisor)),
        ("Mul", _over(X, divisor), gate),
    ]


_ONE_PLUS_ERF = [
    ("Add", ("Erf", _over(X, math.sqrt(2))), 1),
    ("Erfc", _over(("Neg", X), math.sqrt(2))),  # Keras writes it, though ONNX has no such operator
]
_CUBE = [("Pow", X, 3), ("Mul", X, ("Mul", X, X))]
_TANH = ("Tanh", ("Mul", math.sqrt(2 / math.pi), ("Add", X, ("Mul", 0.044715, _CUBE))))
_DILATED = ["DepthToSpace", "Transpose", "Conv", "Transpose", "SpaceToDepth", "Transpose"]
_RAMP = (nn.ReLU6, ("Add", X, 3))

PATTERNS: list[tuple[Callable[[], nn.Layer], Any]] = [
    (nn.SiLU, ("Mul", X, ("Sigmoid", [X, ("Mul", X, 1)]))),
    (nn.GELU, _x_times(_ONE_PLUS_ERF, 2)),
    (partial(nn.GELU, "tanh"), _x_times(("Add", _TANH, 1), 2)),
    (nn.Hardswish, [*_x_times(_RAMP, 6), ("Mul", X, (nn.Hardsigmoid, X))]),
    (nn.Hardsigmoid, _over(_RAMP, 6)),
    (nn.Mish, ("Mul", X, ("Tanh", ("Softplus", X)))),
    (nn.ReLU6, [("Max", ("Min", X, 6), 0), ("Relu", ("Min", X, 6))]),
]


def activation(
    name: str, makers: Mapping[str, onnx.NodeProto], values: Mapping[str, Any]
) -> tuple[str, nn.Layer] | None:
    """The input and the layer that give the tensor `name`, if the nodes before it spell one."""
    ranks = [0]  # of the constants, which must not add axes by broadcasting

    def matches(pattern: Any, name: str, x: str | None) -> Iterator[str | None]:
        """Each tensor that `X` can stand for, given that it is `x` if that is known."""
        value, node = values.get(name), makers.get(name)
        if pattern is X:
            if isinstance(value, Batch) and (x is None or values[x] is value):
                yield name
        elif isinstance(pattern, list):
            for alternative in pattern:
                yield from matches(alternative, name, x)
        elif not isinstance(pattern, tuple):
            if _is_number(value, pattern):
                ranks.append(values[name].ndim)
                yield x
        elif node is None:
            return
        elif isinstance(pattern[0], type):
            direct = node.op_type in ("Clip", "HardSigmoid") and isinstance(value, Batch)
            if direct and isinstance(values[name].layer, pattern[0]):
                yield from matches(pattern[1], node.input[0], x)
        elif (node.op_type.replace("Sum", "Add"), len(node.input)) == (
            pattern[0],
            len(pattern) - 1,
        ):
            commutes = pattern[0] in ("Add", "Mul", "Min", "Max")
            for operands in (node.input[:], node.input[::-1])[: 1 + commutes]:
                found = [x]
                for part, operand in zip(pattern[1:], operands, strict=True):
                    found = [now for before in found for now in matches(part, operand, before)]
                yield from found

    for layer, pattern in PATTERNS if makers[name].op_type in ("Mul", "Div", "Max", "Relu") else ():
        for x in matches(pattern, name, None):
            if x is not None and values[x].rank >= max(ranks):
                return x, layer()
    return None


def _is_number(value: object, number: float) -> bool:
    if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.kind not in "fi":
        return False
    return math.isclose(value.item(), number, rel_tol=ROUNDING)


def dilated_convolution(
    last: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto]
) -> onnx.NodeProto | None:
    """The Conv that ends in `last`, but for a transposition by SWAP.

    At a free size, TensorFlow dilates by dealing the pixels out to more samples, and back.
    """
    chain = [last]
    while len(chain) < 6 and chain[-1].input and chain[-1].input[0] in makers:
        chain.append(makers[chain[-1].input[0]])
    if [node.op_type for node in chain] != _DILATED:
        return None
    given = [{a.name: onnx.helper.get_attribute_value(a) for a in n.attribute} for n in chain]
    join, convolution, split = given[::2]
    if given[1::2] != [{"perm": SWAP}] * 3 or join != split or join.keys() != {"blocksize"}:
        return None
    plain = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4, "auto_pad": b"NOTSET"}
    if any(convolution.pop(name, default) != default for name, default in plain.items()):
        return None
    inputs, dilations = [chain[-1].input[0], *chain[2].input[1:]], [join["blocksize"]] * 2
    return onnx.helper.make_node("Conv", inputs, last.output, dilations=dilations, **convolution)
