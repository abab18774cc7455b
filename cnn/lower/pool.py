"""Pools. Each works out its windows here, and one kernel applies them."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from cnn.core.arrays import Array
from cnn.graph.node import Node
from cnn.graph.shapes import POOLS
from cnn.graph.windows import halves, reach
from cnn.lower.broadcast import expand, lower_sum
from cnn.lower.rearrange import with_gradients
from cnn.plan.builder import Plan, Value


def _windows(node: Node, axis: int) -> tuple[Array, Array, int, Array | int]:
    """The start, stop, step and divisor of each window along one axis, cut to the image."""
    given, size, count = node.arguments, node.inputs[0].shape[1 + axis], node.shape[1 + axis]
    if "output_size" in given:
        edges = np.arange(count + 1) * size
        start, stop = edges[:-1] // count, -(-edges[1:] // count)
        return start, stop, 1, stop - start
    step, padding = given.get("dilation", (1, 1))[axis], given["padding"][axis]
    span, first = reach(node)[axis], np.arange(count) * given["stride"][axis] - padding
    start = np.where(first < 0, first % step, first)
    stop = np.maximum(np.minimum(first + span, size), start)
    if node.op == "max_pool" or given["divisor_override"]:
        return start, stop, step, (axis == 0 and given.get("divisor_override")) or 1
    with_padding = np.minimum(span, size + padding - first)
    return start, stop, step, with_padding if given["count_include_pad"] else stop - start


def _geometry(node: Node) -> tuple[Array, Array, bool]:
    axes = [
        np.stack(np.broadcast_arrays(*_windows(node, axis)), axis=1).astype(np.intp)
        for axis in range(len(node.shape) - 1)
    ]
    rows, columns, *_ = *axes, _one_window(1)  # a signal has one column
    return rows, columns, halves(node)


def _unpool(plan: Plan, node: Node, winners: Value | None, what: str, dy: Value) -> Value:
    dx = plan.value(node.inputs[0].shape)
    plan.add(plan.kernels.PoolBackward(dx, dy, *_geometry(node), winners), what)
    return dx


def _global_average(plan: Plan, node: Node, x: Value) -> Value:
    """Each row first, so that threads can share a sample. The gradient is never written out."""
    y, rows, pixels = plan.value(node.shape), plan.value(x.shape[:2]), x.height * x.width
    each_row = np.arange(x.height)[:, None] * [1, 1, 0, 0] + [0, 1, 1, x.height]
    plan.add(
        plan.kernels.AvgPoolForward(x, rows, each_row, _one_window(x.width, x.width), False, None)
    )
    plan.add(
        plan.kernels.AvgPoolForward(rows, y, _one_window(x.height), _one_window(1), False, None)
    )

    def gradient(dy: Value) -> Value:
        return expand(plan, plan.pointwise("scale_by", dy, arguments=[1 / pixels]), x.shape)

    return with_gradients(plan, y, (x, gradient))


def _one_window(size: int, divisor: int = 1) -> Array:
    return np.array([[0, size, 1, divisor]], np.intp)


def pool(plan: Plan, node: Node, x: Value) -> Value:
    if node.op == "adaptive_avg_pool" and node.shape[1:] == (1, 1):
        return _global_average(plan, node, x)
    if node.op == "adaptive_avg_pool" and node.shape[1:] == (1,):
        return lower_sum(plan, replace(node, op="mean"), x)
    y, takes_largest = plan.value(node.shape, x.needs_gradient), "max" in node.op
    winners = plan.value(y.shape) if takes_largest and y.needs_gradient else None
    kernel = plan.kernels.MaxPoolForward if takes_largest else plan.kernels.AvgPoolForward
    plan.add(kernel(x, y, *_geometry(node), winners, bool(node.fused_one("relu"))))

    def add_backward(dy: Value) -> None:
        unpool = partial(_unpool, plan, node, winners, "dx", dy)
        plan.send(x, plan.remakable(unpool) if x.size >= 4 * y.size else unpool())

    plan.on_backward(y, add_backward)
    return y


class Halving:
    """The 2×2 max-pool `node`, which a convolution does as it goes. Its result is `y`."""

    def __init__(self, plan: Plan, node: Node, y: Value) -> None:
        self.image = plan.value(node.inputs[0].shape)  # for its sizes alone: it is never stored
        self.winners = plan.value(y.shape) if y.needs_gradient else None
        # Both gradients may need the dy of the whole image, which is made once.
        self.unpool = cache(partial(_unpool, plan, node, self.winners, "unpool"))


LOWERINGS = dict.fromkeys(POOLS, pool)
