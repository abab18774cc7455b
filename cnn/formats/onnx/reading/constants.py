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
from cnn.core.size import Size, value_of
from cnn.formats.onnx.reading.batch import Batch, Samples
from cnn.formats.onnx.reading.node import Node, Operator, fixed

MAX_SIZES = 256  # in one array; a longer one is a table of indices, not a shape
MAX_TERMS = 400  # in the formula of one size, which a file could double with each node


def is_constant(node: Node) -> bool:
    read = node.inputs[:1] if node.operator == "CastLike" else node.inputs
    return node.operator == "Shape" or not any(isinstance(value, Batch) for value in read)


def fold(node: Node) -> list[Array]:
    if node.operator not in FOLDS:
        raise ValueError("this operator is not supported on constants")
    results = FOLDS[node.operator](node)
    return [_tidy(np.asarray(one)) for one in (results if node.operator == "Split" else [results])]


def _tidy(array: Array) -> Array:
    if array.dtype != object:
        return array
    if array.size > MAX_SIZES or not any(isinstance(one, Size | Samples) for one in array.flat):
        return fixed(array)
    for item in array.flat:
        terms = [getattr(item, "factor", item)]
        for term in terms:
            terms += term.operands if isinstance(term, Size) else ()
            if len(terms) > MAX_TERMS:
                raise ValueError(f"the formula of a size may have {MAX_TERMS} terms at most")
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
        function = on_arrays
        if any(array.dtype == object for array in arrays):
            function = np.frompyfunc(on_sizes, min(len(arrays), 2), 1)
        return function(*arrays) if len(arrays) == 1 else functools.reduce(function, arrays)

    return apply


def _variadic(on_arrays: Callable[..., Any], on_sizes: Any) -> Operator:
    return lambda node: (
        _arithmetic(on_arrays, on_sizes)(node) if node.inputs[1:] else node.inputs[0]
    )


def _comparison(function: np.ufunc) -> Operator:
    return lambda node: function(*_operands(node))


def _divide_arrays(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_sizes(a: Any, b: Any) -> Any:
    """Whole numbers round towards zero."""
    if isinstance(value_of(a), float) or isinstance(value_of(b), float):
        return a / b
    if _least(a) >= 0 and _least(b) >= 0:
        return a // b
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _least(size: Any) -> float:
    """A bound below `size` for every image. It spares a comparison, which would become a guard."""
    if not isinstance(size, Size) or size.op in ("size", "abs"):
        return {"size": 1, "abs": 0}[size.op] if isinstance(size, Size) else size  # type: ignore[no-any-return]
    a, b = _least(size.operands[0]), size.operands[-1]
    if size.op == "add":
        return a + _least(b)
    if size.op == "mul" and min(a, _least(b)) >= 0:
        return a * _least(b)
    if size.op in ("sub", "floordiv") and isinstance(b, int) and b > 0 and a > -math.inf:
        return Size.of(size.op, a, b).value  # type: ignore[no-any-return]
    return -math.inf


def _extreme(sign: int, a: Any, b: Any) -> Any:
    """The larger or the smaller, without the comparison that would fix which one it is."""
    twice = a + b + sign * abs(a - b)
    return twice // 2 if isinstance(value_of(twice), int) else (min, max)[sign > 0](a, b)


def _mod(node: Node) -> Any:
    return (_arithmetic(np.fmod) if node.get("fmod") else _arithmetic(np.mod, operator.mod))(node)


def _constant(node: Node) -> Any:
    for name, dtype in ("value", None), ("value_float", np.float32), ("value_int", np.int64):
        if (value := node.get(name, node.get(name + "s"))) is not None:
            return np.asarray(value, dtype)
    return np.zeros(())  # another form, which is then refused as unread


def _shape(node: Node) -> Array:
    x = node.inputs[0]
    sizes = list(x.sizes if isinstance(x, Batch) else x.shape)
    if isinstance(x, Batch) and x.axis is not None:
        batch = node.file.batch
        sizes[x.axis] = Samples(sizes[x.axis]) if batch is None else batch * sizes[x.axis]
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
    return np.frompyfunc(_whole if dtype.kind == "i" else lambda size: size * 1.0, 1, 1)(value)


def _whole(size: Any) -> Any:
    if not isinstance(value_of(getattr(size, "factor", size)), float):
        return size
    if isinstance(size, Samples):
        return Samples(_whole(size.factor))
    return math.floor(size) if size >= 0 else math.ceil(size)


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
    sizes = fixed(node.inputs[-1]).tolist()
    return np.broadcast_to(fixed(value), np.broadcast_shapes(value.shape, sizes))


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
    start, limit, step = map(fixed, node.inputs)
    _make_room(node, abs(math.ceil((limit.item() - start.item()) / step.item())))
    return np.arange(start, limit, step, dtype=start.dtype)


def _reduction(function: Callable[..., Any]) -> Operator:
    def apply(node: Node) -> Any:
        value, keep = node.array(0), bool(node.get("keepdims", 1))
        every = () if node.get("noop_with_empty_axes") else range(value.ndim)
        axes = tuple(node.argument("axes", 1) or every)
        return function(value, axis=axes, dtype=value.dtype, keepdims=keep)

    return apply


FOLDS: dict[str, Operator] = {
    "Abs": _arithmetic(np.abs, abs),
    "Add": _arithmetic(np.add, operator.add),
    "And": _comparison(np.logical_and),
    "Cast": _cast,
    "CastLike": _cast,
    "Ceil": _arithmetic(np.ceil, lambda size: math.ceil(size) * 1.0),
    "Concat": lambda node: np.concatenate(node.inputs, node.get("axis")),
    "Constant": _constant,
    "ConstantOfShape": _expand,
    "Div": _arithmetic(_divide_arrays, _divide_sizes),
    "Equal": _comparison(np.equal),
    "Expand": _expand,
    "Floor": _arithmetic(np.floor, lambda size: math.floor(size) * 1.0),
    "Gather": _gather,
    "GatherND": _gather_points,
    "Greater": _comparison(np.greater),
    "GreaterOrEqual": _comparison(np.greater_equal),
    "Identity": lambda node: node.array(0),
    "Less": _comparison(np.less),
    "LessOrEqual": _comparison(np.less_equal),
    "Max": _variadic(np.maximum, functools.partial(_extreme, 1)),
    "Min": _variadic(np.minimum, functools.partial(_extreme, -1)),
    "Mod": _mod,
    "Mul": _arithmetic(np.multiply, operator.mul),
    "Neg": _arithmetic(np.negative, operator.neg),
    "Not": _comparison(np.logical_not),
    "Or": _comparison(np.logical_or),
    "Pow": _arithmetic(lambda base, exponent: (base**exponent).astype(base.dtype)),
    "Range": _range,
    "Reciprocal": _arithmetic(np.reciprocal, lambda size: 1 / size),
    "ReduceMean": _reduction(np.mean),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Reshape": _reshape,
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
    "Where": lambda node: np.where(*_operands(node)),
    "Xor": _comparison(np.logical_xor),
}
