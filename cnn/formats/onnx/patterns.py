"""Activations that exporters spell out in several nodes.

A pattern is `X` for the activation's input, a number for that constant, a tuple for an operator
and its operands, or a list of alternatives.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx

from cnn.formats.onnx.flow import Flow
from cnn.nn import GELU, Layer, ReLU6, SiLU

X = "x"


def _half_x_times_one_plus(curve: Any) -> list[Any]:
    gate = ("Add", curve, 1)
    orders = ((X, gate, 0.5), (gate, 0.5, X), (0.5, X, gate))
    return [("Mul", ("Mul", a, b), c) for a, b, c in orders]


_ERF = ("Erf", [("Div", X, math.sqrt(2)), ("Mul", X, math.sqrt(0.5))])
_CUBE = [("Pow", X, 3), ("Mul", X, ("Mul", X, X))]
_TANH = ("Tanh", ("Mul", math.sqrt(2 / math.pi), ("Add", X, ("Mul", 0.044715, _CUBE))))

PATTERNS: list[tuple[Callable[[], Layer], Any]] = [
    (SiLU, ("Mul", X, ("Sigmoid", [X, ("Mul", X, 1)]))),
    (GELU, _half_x_times_one_plus(_ERF)),
    (partial(GELU, "tanh"), _half_x_times_one_plus(_TANH)),
    (ReLU6, [("Max", ("Min", X, 6), 0), ("Relu", ("Min", X, 6))]),
]


def activation(
    name: str, makers: Mapping[str, onnx.NodeProto], values: Mapping[str, object]
) -> Flow | None:
    """The tensor `name` as one activation layer, if the nodes that lead to it spell one."""

    def matches(pattern: Any, name: str, x: str | None) -> Iterator[str | None]:
        """Each tensor that `X` can stand for, given that it is `x` if that is known."""
        if pattern is X:
            if x in (None, name):
                yield name
        elif isinstance(pattern, list):
            for alternative in pattern:
                yield from matches(alternative, name, x)
        elif not isinstance(pattern, tuple):
            if _is_number(values.get(name), pattern):
                yield x
        elif (node := makers.get(name)) and len(node.input) == len(pattern) - 1:
            if pattern[0] != ("Add" if node.op_type == "Sum" else node.op_type):
                return
            commutes = pattern[0] in ("Add", "Mul", "Min", "Max")
            for operands in (node.input[:], node.input[::-1])[: 1 + commutes]:
                found = [x]
                for part, operand in zip(pattern[1:], operands, strict=True):
                    found = [now for before in found for now in matches(part, operand, before)]
                yield from found

    for layer, pattern in PATTERNS:
        for x in matches(pattern, name, None):
            if isinstance(flow := values.get(x or ""), Flow):
                return flow.then(layer())
    return None


def _is_number(value: object, number: float) -> bool:
    """Whether `value` is this scalar, to float32's rounding."""
    if not isinstance(value, np.ndarray) or value.shape not in ((), (1,)):
        return False
    return value.dtype.kind in "fi" and math.isclose(value.item(), number, rel_tol=2e-7)
