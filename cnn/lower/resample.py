"""Padding and interpolation: along each axis, an output is a weighted sum of a few inputs."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cnn.core.arrays import Array
from cnn.graph.node import Node
from cnn.lower.rearrange import filled_view, reshape, view_of, with_gradients
from cnn.plan.builder import Plan, Value
from cnn.plan.rearranging import View

if TYPE_CHECKING:
    from cnn_ext.kernels import Kernels

MOST_COPIES = 16  # of one value that a gather adds up; for more, `resample` is quicker
NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Terms(NamedTuple):
    """A sparse matrix: output `outputs[i]` of `size` has `weights[i]` of input `inputs[i]`."""

    outputs: Array
    inputs: Array
    weights: Array
    size: int

    @classmethod
    def copies(cls, places: Array) -> "Terms":
        return cls(np.arange(len(places)), places, np.ones(len(places)), len(places))

    def transposed(self, size: int) -> "Terms":
        return Terms(self.inputs, self.outputs, self.weights, size)


def resample(plan: Plan, x: Value, axes: dict[int, Terms]) -> Value:
    shape = tuple(axes[axis].size if axis in axes else n for axis, n in enumerate(x.shape))
    if not axes:
        return reshape(plan, x, shape)
    if 0 in axes or len(shape) > 3:  # the kernel knows rows and columns, so make each the rows
        for axis, terms in axes.items():
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            image = reshape(plan, x, (math.prod(before), x.shape[axis], math.prod(after)))
            x = reshape(plan, resample(plan, image, {1: terms}), (*before, terms.size, *after))
        return x

    def blend(terms: Terms) -> "Kernels.Blend":
        order = np.argsort(terms.outputs, kind="stable")
        starts = np.searchsorted(terms.outputs[order], np.arange(terms.size + 1))
        inputs, weights = terms.inputs[order].astype(np.intp), terms.weights[order]
        return plan.kernels.Blend(starts, inputs, weights.astype(plan.dtype))

    y, rows = plan.value(shape), axes.get(1) or Terms.copies(np.arange(x.height))
    plan.add(plan.kernels.Resample(x, y, blend(rows), blend(axes[2]) if 2 in axes else None))
    return y


def _with_transpose(plan: Plan, x: Value, y: Value, axes: dict[int, Terms]) -> Value:
    back = {axis: terms.transposed(x.shape[axis]) for axis, terms in axes.items()}
    return with_gradients(plan, y, (x, lambda dy: resample(plan, dy, back)))


def _repeat(plan: Plan, x: Value, axes: dict[int, Array]) -> Value:
    """Each output is a copy of the input at its place, so the forward pass is a view."""
    view = view_of(x)
    for axis, places in axes.items():
        view = view.taken(axis, places)
    y = plan.rearranged(view, x.shape and view.shape)
    if math.prod(np.bincount(places).max() for places in axes.values()) > MOST_COPIES:
        return _with_transpose(plan, x, y, {axis: Terms.copies(axes[axis]) for axis in axes})

    def add_copies(dy: Value) -> Value:
        total = filled_view(dy, 0)
        if len(total.parts) > 1:
            total = View.whole(dy, dy.shape)
        for axis, places in axes.items():
            total = total.summed(axis, places, x.shape[axis])
        return plan.rearranged(total, x.shape)

    return with_gradients(plan, y, (x, add_copies))


def lower_pad(plan: Plan, node: Node, x: Value) -> Value:
    mode = node.arguments["mode"]
    sides = {axis: pair for axis, pair in enumerate(node.arguments["padding"]) if any(pair)}
    if mode != "constant":
        rule: Any = NUMPY_MODES[mode]
        return _repeat(plan, x, {a: np.pad(np.arange(x.shape[a]), sides[a], rule) for a in sides})
    view = filled_view(x, node.arguments["value"])
    for axis, (before, after) in sides.items():
        view = view.padded(axis, before, after)

    def crop(dy: Value) -> Value:
        inside = view_of(dy)
        for axis, (before, _) in sides.items():
            inside = inside.taken(axis, before + np.arange(x.shape[axis]))
        return plan.rearranged(inside, x.shape)

    return with_gradients(plan, plan.rearranged(view, node.shape), (x, crop))


def lower_interpolate(plan: Plan, node: Node, x: Value) -> Value:
    mode, scales = node.arguments["mode"], node.arguments["scale_factor"]
    places = {}
    for axis in range(1, len(x.shape)):
        inputs, count = x.shape[axis], node.shape[axis]
        outputs, step = np.arange(count), 1 / scales[axis - 1] if scales else inputs / count
        if mode != "linear":  # in float32, so that a place between two inputs falls as in PyTorch
            centres = outputs + 0.5 * (mode == "nearest-exact")
            place = np.multiply(centres, step, dtype=np.float32).astype(int)
        elif node.arguments["align_corners"]:
            place = np.linspace(0, inputs - 1, count)
        else:
            place = outputs if count == inputs else (outputs + 0.5) * step - 0.5
        places[axis] = np.clip(place, 0, inputs - 1)
    if mode != "linear":
        return _repeat(plan, x, places)
    axes = {axis: _between_neighbours(place) for axis, place in places.items()}
    return _with_transpose(plan, x, resample(plan, x, axes), axes)


def _between_neighbours(places: Array) -> Terms:
    below = places.astype(int)
    inputs = np.stack([below, below + 1], axis=1)
    weights = 1 - np.abs(places[:, None] - inputs)
    return Terms(np.nonzero(weights)[0], inputs[weights != 0], weights[weights != 0], len(places))


LOWERINGS = {"pad": lower_pad, "interpolate": lower_interpolate}
