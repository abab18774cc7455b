"""Nodes whose results are known on loading: weights, and the arithmetic of shapes.

A `Shape` gives an array of `Size`s, and NumPy's arithmetic on objects keeps their formulas. That
is what leaves a loaded model's image size free.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from cnn.core.arrays import Array
from cnn.core.size import FORMULAS, Size
from cnn.formats.onnx.reading import formulas
from cnn.formats.onnx.reading.batch import Batch, Samples
from cnn.formats.onnx.reading.node import Node, Operator, Value, fixed
from cnn.graph.symbol import BATCH
from cnn.graph.tensor import Tensor

MAX_SIZES = 256  # in one array; a longer one is a table of indices, not a shape


def is_constant(node: Node) -> bool:
    read = node.inputs[:1] if node.operator == "CastLike" else node.inputs
    return node.operator == "Shape" or not any(isinstance(value, Batch) for value in read)


def fold(node: Node) -> list[Any]:
    results = FOLDS[node.operator](node)
    return [_tidy(one) for one in (results if node.operator == "Split" else [results])]


def _tidy(result: Any) -> Value:
    if isinstance(result, Batch):
        return result
    if (array := np.asarray(result)).dtype != object:
        return array
    if array.size > MAX_SIZES or not any(isinstance(one, Size | Samples) for one in array.flat):
        return fixed(array)
    for item in array.flat:
        formulas.check_length(item)
    return array


def _make_room(node: Node, *shape: int) -> None:
    node.file.spend(8 * math.prod(shape))


def _operands(node: Node) -> list[Array]:
    """The inputs of an operator that broadcasts."""
    arrays = node.inputs
    _make_room(node, *(shape := np.broadcast_shapes(*(array.shape for array in arrays))))
    return [*map(fixed, arrays)] if math.prod(shape) > MAX_SIZES else arrays


def _arithmetic(on_arrays: Callable[..., Any], on_sizes: Any = None) -> Operator:
    """`on_sizes` takes single numbers. Without it, sizes are fixed."""

    def apply(node: Node) -> Any:
        arrays = _operands(node) if on_sizes else [*map(fixed, _operands(node))]
        has_sizes = any(array.dtype == object for array in arrays)
        function = np.frompyfunc(on_sizes, min(len(arrays), 2), 1) if has_sizes else on_arrays
        result = function(*arrays) if len(arrays) == 1 else functools.reduce(function, arrays)
        if has_sizes and any(map(formulas.is_float32, arrays)):
            return np.frompyfunc(formulas.rounded, 1, 1)(result)
        return result

    return apply


def _variadic(on_arrays: Callable[..., Any], on_sizes: Any) -> Operator:
    return lambda node: (
        _arithmetic(on_arrays, on_sizes)(node) if node.inputs[1:] else node.inputs[0]
    )


def _comparison(op: str) -> Operator:
    return _arithmetic(FORMULAS[op], functools.partial(formulas.compare, op))


def _where(node: Node) -> Any:
    arrays = _operands(node)
    choose: Any = np.frompyfunc(formulas.choose, 3, 1) if arrays[0].dtype == object else np.where
    return choose(*arrays)


def _divide_arrays(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _clip(node: Node) -> Any:
    value = node.array(0)
    bounds = {"Max": node.array(1, node.get("min")), "Min": node.array(2, node.get("max"))}
    for extreme, bound in bounds.items():
        if bound is not None:
            node.inputs = [value, np.asarray(bound, getattr(bound, "dtype", np.float32))]
            value = np.asarray(FOLDS[extreme](node))
    return value


def _mod(node: Node) -> Any:
    return (_arithmetic(np.fmod) if node.get("fmod") else _arithmetic(np.mod, operator.mod))(node)


def _constant(node: Node) -> Any:
    for name, dtype in ("value", None), ("value_float", np.float32), ("value_int", np.int64):
        if (value := node.get(name, node.get(name + "s"))) is not None:
            return np.asarray(value, dtype)
    return np.zeros(())  # another form, which is then refused as unread


def _shape(node: Node) -> Array:
    x = node.inputs[0]
    sizes = node.file.sizes(x) if isinstance(x, Batch) else x.shape
    return np.array(sizes[node.get("start") : node.get("end")], object)


def _cast(node: Node) -> Any:
    node.get("saturate"), node.get("round_mode")  # of 8-bit floats, which are refused here
    value = node.array(0)
    if node.operator == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(node.get("to"))
    elif isinstance(like := node.inputs[1], Batch):
        dtype = np.dtype(np.float32)
    else:
        dtype = fixed(like).dtype
    if dtype not in (np.float32, np.float64, np.int32, np.int64, np.bool_):
        raise ValueError(f"to={dtype} is not supported")
    if value.dtype != object or dtype.kind == "b":
        return value.astype(dtype)
    casts = {"float32": formulas.to_float32, "float64": lambda size: size * 1.0}
    return np.frompyfunc(casts.get(dtype.name, formulas.to_whole), 1, 1)(value)


def _slice(node: Node) -> Any:
    index = [slice(None)] * node.array(0).ndim
    for axis, part in node.slices().items():
        index[axis] = part
    return node.array(0)[tuple(index)]


def _split(node: Node) -> Any:
    value, axis = node.array(0), node.get("axis", 0)
    before = (slice(None),) * range(value.ndim)[axis]
    return [value[(*before, part)] for part in node.parts(value.shape[axis])]


def _reshape(node: Node) -> Any:
    value, sizes, literal = node.array(0), node.argument("shape", 1), node.get("allowzero")
    return value.reshape([n if n or literal else value.shape[i] for i, n in enumerate(sizes)])


def _squeeze(node: Node) -> Any:
    axes = node.argument("axes", 1)
    return node.array(0).squeeze(None if axes is None else tuple(axes))


def _expand(node: Node) -> Any:
    """The result is a view, and takes no memory unless another node reads it."""
    value = node.array(0)
    if node.operator == "ConstantOfShape":
        value = node.get("value", np.zeros(1, np.float32)).reshape(())
    sizes, value = node.inputs[-1], fixed(value)
    if sizes.size and isinstance(sizes[0], Samples) and value.dtype == np.float32:  # zeros_like
        rest = [-1 if type(size) is int and size == 1 else size for size in sizes[1:]]
        if sizes[0].factor == 1 and value.ndim <= len(sizes):
            return Batch(Tensor.of(value).expand(BATCH, *rest), 0)
    return np.broadcast_to(value, np.broadcast_shapes(value.shape, fixed(sizes).tolist()))


def _tile(node: Node) -> Any:
    value, repeats = fixed(node.array(0)), fixed(node.array(1)).tolist()
    _make_room(node, value.size, *map(abs, repeats))
    return np.tile(value, repeats)


def _gather(node: Node) -> Any:
    value, indices, axis = node.array(0), fixed(node.array(1)), node.get("axis", 0)
    _make_room(node, indices.size, value.size // max(value.shape[axis], 1))
    return value.take(indices, axis)


def _gather_points(node: Node) -> Any:
    node.choice("batch_dims", 0)
    value, indices = node.array(0), fixed(node.array(1))
    _make_room(node, *indices.shape[:-1], *value.shape[indices.shape[-1] :])
    return value[tuple(np.moveaxis(indices, -1, 0))]


def _range(node: Node) -> Any:
    start, limit, step = (fixed(value).item() for value in node.inputs)
    _make_room(node, abs(math.ceil((limit - start) / step)))
    return np.arange(start, limit, step, dtype=fixed(node.inputs[0]).dtype)


def _reduction(function: Callable[..., Any]) -> Operator:
    def apply(node: Node) -> Any:
        value, keep = node.array(0), bool(node.get("keepdims", 1))
        every = () if node.get("noop_with_empty_axes") else range(value.ndim)
        axes = tuple(node.argument("axes", 1) or every)
        value = value if function is np.prod else fixed(value)
        return function(value, axis=axes, dtype=value.dtype, keepdims=keep)

    return apply


FOLDS: dict[str, Operator] = {
    "Abs": _arithmetic(np.abs, abs),
    "Add": _arithmetic(np.add, operator.add),
    "And": _arithmetic(np.logical_and),
    "Cast": _cast,
    "CastLike": _cast,
    "Ceil": _arithmetic(np.ceil, lambda size: math.ceil(size) * 1.0),
    "Clip": _clip,
    "Concat": lambda node: np.concatenate(node.inputs, node.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _expand,
    "Div": _arithmetic(_divide_arrays, formulas.divide),
    "Equal": _comparison("eq"),
    "Expand": _expand,
    "Floor": _arithmetic(np.floor, lambda size: math.floor(size) * 1.0),
    "Gather": _gather,
    "GatherND": _gather_points,
    "Greater": _comparison("gt"),
    "GreaterOrEqual": _comparison("ge"),
    "Identity": lambda node: node.array(0),
    "Less": _comparison("lt"),
    "LessOrEqual": _comparison("le"),
    "Max": _variadic(np.maximum, functools.partial(formulas.extreme, 1)),
    "Min": _variadic(np.minimum, functools.partial(formulas.extreme, -1)),
    "Mod": _mod,
    "Mul": _arithmetic(np.multiply, operator.mul),
    "Neg": _arithmetic(np.negative, operator.neg),
    "Not": _arithmetic(np.logical_not, functools.partial(formulas.compare, "eq", 0)),
    "Or": _arithmetic(np.logical_or),
    "Pow": _arithmetic(lambda base, exponent: (base**exponent).astype(base.dtype)),
    "Range": _range,
    "Reciprocal": _arithmetic(np.reciprocal, lambda size: 1 / size),
    "ReduceMean": _reduction(np.mean),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Reshape": _reshape,
    "Round": _arithmetic(np.round, lambda size: round(size) * 1.0),
    "Shape": _shape,
    "Sign": _arithmetic(np.sign),
    "Slice": _slice,
    "Split": _split,
    "Sqrt": _arithmetic(np.sqrt),
    "Squeeze": _squeeze,
    "Sub": _arithmetic(np.subtract, operator.sub),
    "Tile": _tile,
    "Transpose": lambda node: node.array(0).transpose(node.get("perm")),
    "Unsqueeze": lambda node: np.expand_dims(node.array(0), node.argument("axes", 1)),
    "Where": _where,
    "Xor": _arithmetic(np.logical_xor),
}
