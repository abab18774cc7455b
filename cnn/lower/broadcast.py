"""Broadcasts and reductions, each of which is the other's backward pass, and bare weights."""

import math

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.graph.node import Node
from cnn.graph.shapes import inverse
from cnn.lower.rearrange import filled_view, permute, reshape, view_of, with_gradients
from cnn.plan.builder import Plan, Value
from cnn.plan.formulas import Formula, count_bands
from cnn.plan.rearranging import Part, Shared, View, Window
from cnn_ext.engine import Op, Tensor


def apply(plan: Plan, function: str, *operands: Value | float) -> Value:
    """A pointwise function of numbers and values, which broadcast."""
    shapes = [x.shape for x in operands if isinstance(x, Value)]
    shape = tuple(map(max, zip(*shapes, strict=True)))
    values = (x if isinstance(x, Value) else constant(plan, x, len(shape)) for x in operands)
    return plan.pointwise(
        function, *(x if x.shape == shape else expand(plan, x, shape) for x in values)
    )


def constant(plan: Plan, number: float, rank: int) -> Value:
    lanes = plan.zeros(plan.lanes)
    with np.errstate(over="ignore"):
        lanes[:] = number
    y = shared(plan, lanes, lanes[:1].reshape((1,) * rank))
    y.fills_lanes = True
    return y


def shared(plan: Plan, storage: Array, array: Array) -> Value:
    """`array`, which starts where `storage` does, as the value of every sample."""
    steps = [stride // array.itemsize for stride in array.strides]
    return plan.rearranged(View.strided(Shared(storage), array.shape, steps), array.shape)


def one_per_channel(node: Node) -> Shape:
    """The shape of a value for each channel. Only cnn/run/views.py moves those from axis 0."""
    return only_axis(node.shape, node.arguments.get("channel_axis", 0))


def only_axis(shape: Shape, kept: int) -> Shape:
    return tuple(size if axis == kept else 1 for axis, size in enumerate(shape))


def expand(plan: Plan, x: Value, shape: Shape) -> Value:
    """A view that repeats `x`, which pointwise passes read where it lies."""
    view = view_of(x)
    if shape[:1] != x.shape[:1]:  # once it is in every lane, one vector serves all the channels
        source, (first, *pixels) = view_of(
            x if x.fills_lanes else plan.pointwise("splat", x)
        ).parts[0]
        view = View((Part(source, (first + np.arange(shape[0]) % plan.lanes, *pixels)),))
    for axis, size in enumerate(shape):
        if size != view.shape[axis]:
            view = view.taken(axis, np.zeros(size, int))
    return plan.rearranged(view, shape)


def reduce(
    plan: Plan, x: Value, shape: Shape, how: str = "sum", *, times: Value | None = None
) -> Value:
    """The "sum" or "max" over the axes that are 1 in `shape`, of `x` or of `x * times`.

    It is `x` itself if there is nothing to do.
    """
    partly = x.shape[1:] != shape[1:] and shape != only_axis(shape, 0)
    if times and (partly or x.shape == shape):
        x, times = plan.pointwise("mul", x, times), None
    if partly:
        x = _reduce_some_pixels(plan, x, (x.channels, *shape[1:]), how)
    while x.shape != shape:
        if over_channels := x.shape[1:] == shape[1:]:
            y, function, steps = plan.value(shape), f"{how}_channels", (plan.lanes, 0)
        else:  # first to one pixel for each band
            y = plan.value((x.channels, count_bands(x), *shape[2:]))
            function, steps = f"{how}_pixels", (0, plan.lanes)
        factors = x, times or expand(plan, constant(plan, 1, len(shape)), x.shape)
        windows = [factor.window(plan.lanes) for factor in factors]
        plan.add(Formula(function, windows, (), Window(y, 0, *steps), x))
        x, times, y.fills_lanes = y, None, over_channels
    return x


def _reduce_some_pixels(plan: Plan, x: Value, shape: Shape, how: str) -> Value:
    """Counts the axes that stay as channels."""
    kept = [*(axis for axis in range(1, len(shape)) if shape[axis] > 1), 0]
    order = (*kept, *(axis for axis in range(len(shape)) if axis not in kept))
    size = math.prod(shape)
    rows = reshape(plan, permute(plan, x, order), (size, math.prod(x.shape) // size))
    result = view_of(reduce(plan, rows, (size, 1), how)).reshaped(tuple(shape[a] for a in order))
    assert result is not None  # one row can be cut in any way
    return plan.rearranged(result.permuted(inverse(order)))


def add_batch_sum(plan: Plan, node: Node, name: str, gradients: Value) -> None:
    """A weight's gradient, from that of each sample."""
    parameter = node.weights[name]
    order = np.argsort(np.negative(parameter.value.strides), kind="stable").tolist()
    if parameter.ndim > 1:  # each sample becomes one row, laid out like the storage
        padding = parameter.storage.shape[-1] - parameter.shape[order[-1]]
        view = filled_view(gradients, 0).padded(order[-1], 0, padding)
        gradients = reshape(plan, plan.rearranged(view.permuted(order)), (parameter.storage.size,))

    def as_one_row(sums: Tensor, gradient: Array) -> Op:
        return plan.kernels.AddSums(sums, gradient.reshape(1, -1))

    plan.add_sums(plan.kernels.BiasGradient(gradients), parameter, f"d{name}", adder=as_one_row)


def lower_constant(plan: Plan, node: Node) -> Value:
    return constant(plan, node.arguments["value"], len(node.shape))


def lower_weight(plan: Plan, node: Node) -> Value:
    parameter = node.weights["value"]
    y = shared(plan, parameter.storage, parameter.value)
    y.needs_gradient = plan.learns(parameter)
    plan.on_backward(y, lambda dy: add_batch_sum(plan, node, "value", dy))
    return y


def lower_expand(plan: Plan, node: Node, x: Value) -> Value:
    y = expand(plan, x, node.shape)
    return with_gradients(plan, y, (x, lambda dy: reduce(plan, dy, x.shape)))


def lower_sum(plan: Plan, node: Node, x: Value) -> Value:
    share = node.size / math.prod(x.shape) if node.op == "mean" else 1

    def scaled(value: Value) -> Value:
        return plan.pointwise("scale_by", value, arguments=[share])

    y = scaled(reduce(plan, x, node.shape))
    return with_gradients(plan, y, (x, lambda dy: expand(plan, scaled(dy), x.shape)))


def lower_amax(plan: Plan, node: Node, x: Value) -> Value:
    y = reshape(plan, reduce(plan, x, node.shape, "max"), node.shape)

    def shared_by_ties(dy: Value) -> Value:
        ties = reduce(plan, apply(plan, "equal", x, y), y.shape)
        return apply(plan, "mul", apply(plan, "div", dy, ties), apply(plan, "equal", x, y))

    return with_gradients(plan, y, (x, shared_by_ties))


LOWERINGS = {
    "constant": lower_constant,
    "weight": lower_weight,
    "expand": lower_expand,
    "sum": lower_sum,
    "mean": lower_sum,
    "amax": lower_amax,
}
