"""Nodes whose results are known on loading: weights, and the arithmetic of shapes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from cnn.core.arrays import Array
from cnn.formats.onnx.flow import Flow
from cnn.formats.onnx.node import BATCH, Node

MAX_VALUES = 2**26  # so that a small file cannot ask for a vast array


def is_constant(node: Node) -> bool:
    read = node.inputs[:1] if node.operator == "CastLike" else node.inputs
    return node.operator == "Shape" or not any(isinstance(value, Flow) for value in read)


def fold(node: Node) -> Array:
    if node.operator not in FOLDS:
        raise ValueError("this operator is not supported on constants")
    result = np.asarray(FOLDS[node.operator](node))
    if result.dtype == object and BATCH not in result.flat:
        return result.astype(np.int64)
    return result


def _bounded(shape: Any) -> Any:
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(f"a computed constant may have {MAX_VALUES:,} values at most")
    return shape


def _constant(node: Node) -> Any:
    for name, dtype in ("value", None), ("value_float", np.float32), ("value_int", np.int64):
        if (value := node.get(name, node.get(name + "s"))) is not None:
            return np.asarray(value, dtype)
    return np.zeros(())  # another form, which is then refused as unread


def _shape(node: Node) -> Array:
    source: Any = node.inputs[0]
    shape = [BATCH, *source.shape] if isinstance(source, Flow) else source.shape
    return np.array(shape[node.get("start") : node.get("end")], object)


def _cast(node: Node) -> Any:
    node.get("saturate"), node.get("round_mode")  # of 8-bit floats, which are refused here
    value = node.array(0)
    if node.operator == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(node.get("to"))
    else:
        dtype = getattr(node.inputs[1], "dtype", np.dtype(np.float32))
    if dtype not in (np.float32, np.float64, np.int32, np.int64, np.bool_):
        raise ValueError(f"to={dtype} is not supported")
    return value if value.dtype == object and dtype.kind == "i" else _numbers(value).astype(dtype)


def _numbers(value: Array) -> Array:
    if value.dtype == object:
        raise ValueError("arithmetic on the batch size is not supported")
    return value


def _arithmetic(function: Callable[..., Any]) -> Callable[[Node], Any]:
    def apply(node: Node) -> Any:
        operands = [_numbers(node.array(index)) for index in range(len(node.inputs))]
        _bounded(np.broadcast_shapes(*(operand.shape for operand in operands)))
        return np.asarray(function(*operands)).astype(operands[0].dtype)  # integers truncate

    return apply


def _slice(node: Node) -> Any:
    index = [slice(None)] * node.array(0).ndim
    for axis, part in node.slices().items():
        index[axis] = part
    return node.array(0)[tuple(index)]


def _reshape(node: Node) -> Any:
    value, sizes, literal = node.array(0), node.argument("shape", 1), node.get("allowzero")
    return value.reshape([n if n or literal else value.shape[i] for i, n in enumerate(sizes)])


def _squeeze(node: Node) -> Any:
    axes = node.argument("axes", 1)
    return node.array(0).squeeze(None if axes is None else tuple(axes))


def _expand(node: Node) -> Any:
    shape = np.broadcast_shapes(node.array(0).shape, _numbers(node.array(1)).tolist())
    return np.broadcast_to(node.array(0), _bounded(shape))


def _filled(node: Node) -> Any:
    value = node.get("value", np.zeros(1, np.float32))
    return np.full(_bounded(_numbers(node.array(0)).tolist()), value.reshape(()))


def _gather(node: Node) -> Any:
    value, indices, axis = node.array(0), node.array(1), node.get("axis", 0)
    _bounded([indices.size, value.size // max(value.shape[axis], 1)])
    return value.take(indices, axis)


def _concatenate(node: Node) -> Any:
    parts = [node.array(index) for index in range(len(node.inputs))]
    _bounded([sum(part.size for part in parts)])
    return np.concatenate(parts, node.get("axis"))


FOLDS: dict[str, Callable[[Node], Any]] = {
    "Add": _arithmetic(np.add),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": _concatenate,
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Div": _arithmetic(np.divide),
    "Expand": _expand,
    "Gather": _gather,
    "Identity": lambda node: node.array(0),
    "Mul": _arithmetic(np.multiply),
    "Reciprocal": _arithmetic(np.reciprocal),
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Sqrt": _arithmetic(np.sqrt),
    "Squeeze": _squeeze,
    "Sub": _arithmetic(np.subtract),
    "Transpose": lambda node: node.array(0).transpose(node.get("perm")),
    "Unsqueeze": lambda node: np.expand_dims(node.array(0), node.argument("axes", 1)),
}
