"""Collects ONNX nodes. Weights keep their `state_dict` keys; all other names have a slash."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper

from cnn.core.parameter import Parameter
from cnn.core.size import Size, value_of
from cnn.formats.onnx.writing.freedom import Freedom
from cnn.graph.node import Node

FORMULAS = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "neg": "Neg", "abs": "Abs",
    "pow": "Pow", "floor": "Floor", "ceil": "Ceil", "round": "Round", "eq": "Equal", "lt": "Less",
    "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
}  # fmt: skip


class Builder:
    """Its methods take the names of tensors, add nodes, and return the name of the result."""

    def __init__(self, freedom: Freedom, keys: Mapping[Parameter, str]) -> None:
        self.freedom, self.keys = freedom, keys
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.names: dict[Node, str] = {}  # of the graph's nodes' results
        self._made: dict[Any, str] = {}  # so that a weight or a size is written once

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32, name: str = "") -> str:
        name = name or f"constant/{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, node: Node, name: str, default: ArrayLike | None = None) -> list[str]:
        """The node's weight of that name, or else the default, or else nothing."""
        if (parameter := node.weights.get(name)) is None:
            return [] if default is None else [self.constant(default)]
        if parameter not in self._made:
            key = self.keys.get(parameter, "")
            self._made[parameter] = self.constant(parameter.value, name=key)
        return [self._made[parameter]]

    def given(self, node: Node, name: str) -> Any:
        """An argument, with `Size`s where it varies with the inputs' free sizes."""
        return self.simplest(node.symbolic.get(name, node.arguments[name]))

    def simplest(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.simplest, value))
        return value if self.freedom.varies(value) else value_of(value)

    def shape(self, node: Node) -> tuple[Any, ...]:
        sizes = tuple(Size("size", (node, axis)) for axis in range(len(node.shape)))
        return tuple(self.simplest(sizes))

    def sizes(self, sizes: Iterable[Any]) -> str:
        """A list of whole numbers, of which some may be worked out as the graph runs."""
        if not self.freedom.varies(sizes := tuple(sizes)):
            return self.constant(value_of(sizes), np.int64)
        parts = [self.number(size, np.int64) for size in sizes]
        return self.node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def number(self, size: Any, dtype: DTypeLike) -> str:
        """A number or `Size`, as a tensor of shape [1]."""
        if not self.freedom.varies(size):
            return self.constant([value_of(size)], dtype)
        key = id(size) if size.op != "size" else size.operands
        if key not in self._made:
            self._made[key] = self._formula(size)
            self._made[key, "kept"] = size  # or another object could be given its id
        return self._cast(self._made[key], type(size.value), dtype)

    def _cast(self, name: str, dtype: DTypeLike, wanted: DTypeLike) -> str:
        to = helper.np_dtype_to_tensor_dtype(np.dtype(wanted))
        return name if np.dtype(dtype) == wanted else self.node("Cast", name, to=to)

    def _formula(self, size: Size) -> str:
        if size.op == "size":
            node, axis = size.operands
            return self.node("Shape", self.names[node], start=axis + 1, end=axis + 2)
        if size.op == "float32":
            return self._cast(self.number(size.operands[0], np.float32), np.float32, np.float64)
        is_whole = all(isinstance(value, int) for value in value_of(size.operands))
        dtype = np.int64 if is_whole and size.op not in ("truediv", "pow") else np.float64
        operands = [self.number(operand, dtype) for operand in size.operands]
        if size.op in ("floor", "ceil", "round"):
            rounded = operands[0] if is_whole else self.node(FORMULAS[size.op], *operands)
            return self.node("Cast", rounded, to=TensorProto.INT64)
        if size.op in FORMULAS:
            return self.node(FORMULAS[size.op], *operands)
        if size.op == "ne":
            return self.node("Not", self.node("Equal", *operands))
        a, b = operands
        if is_whole:  # Div rounds towards zero, but Mod has Python's sign
            rest = self.node("Mod", a, b)
            return rest if size.op == "mod" else self.node("Div", self.node("Sub", a, rest), b)
        times = self.node("Floor", self.node("Div", a, b))
        return self.node("Sub", a, self.node("Mul", times, b)) if size.op == "mod" else times

    def count(self, size: Any, dtype: DTypeLike = np.int64) -> str:
        """0, 1, … up to `size`."""
        if not isinstance(size, Size):
            return self.constant(np.arange(size), dtype)
        stop = self.node("Squeeze", self.number(size, dtype))
        return self.node("Range", self.constant(0, dtype), stop, self.constant(1, dtype))
