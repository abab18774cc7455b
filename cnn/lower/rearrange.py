"""Reshapes, permutes, slices and concatenations. Their gradients are rearrangements too.

Each gives a view, which is copied only if a kernel needs it in memory: a run of them is one copy.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.graph.node import Node
from cnn.graph.shapes import inverse, slice_range
from cnn.plan.builder import Plan, Value
from cnn.plan.rearranging import View, concatenated

MOST_SOURCES = 4  # a view with more is copied before it is rearranged again


def with_gradients(plan: Plan, y: Value, *rules: tuple[Value, Callable[[Value], Value]]) -> Value:
    """Gives a new value a backward pass: for each input, the function from dy to its gradient."""

    def add_backward(dy: Value) -> None:
        name = plan.name
        for x, rule in rules:
            if x.needs_gradient:
                plan.name = f"{name} dx"
                plan.send(x, rule(dy))

    y.needs_gradient = any(x.needs_gradient for x, _ in rules)
    plan.on_backward(y, add_backward)
    return y


def view_of(x: Value) -> View:
    """`x` as a view of what it came from."""
    view = x.source_view
    if view and len({part.source for part in view.parts}) <= MOST_SOURCES:
        return view
    return View.whole(x.unpadded or x, x.shape)


def filled_view(x: Value, fill: float | None) -> View:
    """The same, ready to have gaps that hold `fill`."""
    view = view_of(x) if view_of(x).fill in (None, fill) else View.whole(x, x.shape)
    return view._replace(fill=fill)


def reshape(plan: Plan, x: Value, shape: Shape) -> Value:
    one_pixel = x.size == x.pitch, math.prod(shape[1:]) == 1
    if one_pixel[1] and plan.is_narrow(x.shape) and x.source_view and not x.base:
        rows = plan.by_rows(x.source_view)
        views = [View.whole(rows, rows.shape).permuted((*range(1, len(x.shape)), 0))]
    elif one_pixel[0] == one_pixel[1] or (one_pixel[0] and plan.is_narrow(shape)) or _is_shared(x):
        views = [view_of(x), View.whole(x, x.shape)]
    else:
        views = []
    for view in views:
        if reshaped := view.reshaped(shape):
            return plan.rearranged(reshaped, shape)
    if not any(one_pixel):  # the axes are cut across each other
        return reshape(plan, reshape(plan, x, (math.prod(shape),)), shape)
    y = plan.value(shape)
    plan.add(plan.kernels.Flatten(*((y, x) if one_pixel[0] else (x, y)), one_pixel[0]))
    return y


def _is_shared(x: Value) -> bool:
    return not view_of(x).parts[0].source.size


def permute(plan: Plan, x: Value, axes: Sequence[int]) -> Value:
    return plan.permuted(x, view_of(x), axes)


def take(plan: Plan, x: Value, axis: int, places: Array) -> Value:
    return plan.rearranged(view_of(x).taken(axis, places))


def cat(plan: Plan, parts: Sequence[Value], axis: int) -> Value:
    views, most = [filled_view(x, None) for x in parts], plan.kernels.MAX_SOURCES - 1
    if sum(len(view.parts) for view in views) > most:
        views = [View.whole(x, x.shape) for x in parts]
    if len(parts) > most:
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        return cat(plan, [cat(plan, half, axis) for half in halves], axis)
    return plan.rearranged(concatenated(views, axis))


def _reshape_and_back(plan: Plan, x: Value, shape: Shape) -> Value:
    return with_gradients(plan, reshape(plan, x, shape), (x, lambda dy: reshape(plan, dy, x.shape)))


def lower_reshape(plan: Plan, node: Node, x: Value) -> Value:
    return _reshape_and_back(plan, x, node.shape)


def flatten(plan: Plan, x: Value) -> Value:
    return _reshape_and_back(plan, x, (math.prod(x.shape),))


def lower_permute(plan: Plan, node: Node, x: Value) -> Value:
    axes = node.arguments["axes"]
    y = permute(plan, x, axes)
    return with_gradients(plan, y, (x, lambda dy: permute(plan, dy, inverse(tuple(axes)))))


def select(plan: Plan, x: Value, axis: int, places: Array) -> Value:
    """With a backward pass. A place may be taken several times, or never."""

    def added_back(dy: Value) -> Value:
        return plan.rearranged(filled_view(dy, 0).summed(axis, places, x.shape[axis]))

    return with_gradients(plan, take(plan, x, axis, places), (x, added_back))


def lower_slice(plan: Plan, node: Node, x: Value) -> Value:
    axis, places = node.arguments["axis"], slice_range(node)
    return select(plan, x, axis, np.arange(places.start, places.stop, places.step))


def lower_cat(plan: Plan, node: Node, *parts: Value) -> Value:
    axis = node.arguments["axis"]

    def share_of(x: Value, stop: int) -> tuple[Value, Callable[[Value], Value]]:
        return x, lambda dy: take(plan, dy, axis, np.arange(stop - x.shape[axis], stop))

    rules = map(share_of, parts, accumulate(x.shape[axis] for x in parts))
    return with_gradients(plan, cat(plan, parts, axis), *rules)


def lower_detach(plan: Plan, node: Node, x: Value) -> Value:
    return reshape(plan, x, x.shape)


LOWERINGS = {
    "reshape": lower_reshape,
    "permute": lower_permute,
    "slice": lower_slice,
    "cat": lower_cat,
    "detach": lower_detach,
}
