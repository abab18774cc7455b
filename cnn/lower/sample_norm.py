"""Normalisation by a sample's own statistics: layer norm, and group and instance norm."""

import math
from functools import partial

from cnn.core.arrays import Array
from cnn.graph.node import Node
from cnn.lower.broadcast import add_batch_sum, apply, expand, only_axis, reduce, shared
from cnn.lower.rearrange import reshape
from cnn.plan.builder import Plan, Value


def _gamma_and_beta(plan: Plan, node: Node, channels: int) -> tuple[Array, Array]:
    gamma, beta = (node.weights.get(name) for name in ("weight", "bias"))
    ones, zeros = plan.zeros(2, -(-channels // plan.lanes) * plan.lanes)
    ones[:] = 1
    return gamma.storage if gamma else ones, beta.storage if beta else zeros


def _learning(plan: Plan, node: Node) -> list[str]:
    return [name for name, parameter in node.weights.items() if plan.learns(parameter)]


def lower_layer_norm(plan: Plan, node: Node, x: Value) -> Value:
    (gamma, beta), eps = _gamma_and_beta(plan, node, x.channels), node.arguments["eps"]
    y = plan.value(x.shape, x.needs_gradient or bool(_learning(plan, node)))
    plan.add(plan.kernels.LayerNormForward(x, y, gamma, beta, eps))

    def add_backward(dy: Value) -> None:
        dx = plan.value(x.shape)
        plan.add(op := plan.kernels.LayerNormBackward(x, dy, dx, gamma, eps), "dx")
        plan.send(x, dx)
        if plan.learns(node.weights.get("weight")):
            plan.add_total(op, node.weights["weight"], "dweight")
        if plan.learns(node.weights.get("bias")):
            plan.add_sums(plan.kernels.BiasGradient(dy), node.weights["bias"], "dbias")

    plan.on_backward(y, add_backward)
    return y


def lower_group_norm(plan: Plan, node: Node, x: Value) -> Value:
    """With means over a group, d = x - mean(x), r = 1 / sqrt(mean(d²) + eps) and g = gamma dy:

    y = gamma r d + beta          dx = r (g - mean(g) - d r² mean(g d))
    """
    if plan.planar:
        return _group_norm_of_planes(plan, node, x)
    f, groups, channels = partial(apply, plan), node.arguments["groups"], x.channels
    shape = only_axis(node.shape, 0)
    gamma, beta = (
        shared(plan, row, row[:channels].reshape(shape))
        for row in _gamma_and_beta(plan, node, channels)
    )

    over_pixels = partial(reduce, plan, shape=shape)

    def mean(sums: Value) -> Value:
        """Each channel gets its group's, from the sums over each channel's pixels."""
        if groups < channels:
            grouped = reshape(plan, sums, (groups, channels // groups))
            totals = expand(plan, reduce(plan, grouped, (groups, 1)), grouped.shape)
            sums = reshape(plan, totals, sums.shape)
        return f("mul", sums, groups / math.prod(x.shape))

    centre = mean(over_pixels(x))
    d = f("sub", x, centre)
    r = f("rsqrt", f("add", mean(over_pixels(d, times=d)), node.arguments["eps"]))
    scale = f("mul", r, gamma)
    y = f("fma", f("sub", x, centre), scale, beta)  # made again at each use, d is never stored
    y.needs_gradient = x.needs_gradient or bool(_learning(plan, node))

    def add_backward(dy: Value) -> None:
        dbeta = over_pixels(dy)
        dgamma = f("mul", over_pixels(dy, times=f("sub", x, centre)), r)
        for name in _learning(plan, node):
            of_samples = reshape(plan, dgamma if name == "weight" else dbeta, (channels,))
            add_batch_sum(plan, node, name, of_samples)
        if x.needs_gradient:
            minus_r = f("neg", r)
            shift = f("mul", mean(f("mul", dbeta, gamma)), minus_r)
            slope = f("mul", f("mul", mean(f("mul", dgamma, gamma)), r), minus_r)
            plan.send(x, f("fma", dy, scale, f("fma", f("sub", x, centre), slope, shift)))

    plan.on_backward(y, add_backward)
    return y


def _group_norm_of_planes(plan: Plan, node: Node, x: Value) -> Value:
    kernels, (gamma, beta) = plan.kernels, _gamma_and_beta(plan, node, x.height)
    statistics, y = plan.value((2, node.arguments["groups"])), plan.value(x.shape, True)
    plan.add(kernels.GroupNormForward(x, statistics, y, gamma, beta, node.arguments["eps"]))

    def add_backward(dy: Value) -> None:
        dx = plan.value(x.shape)
        dgamma, dbeta = (Value(plan.batch, (x.height,), plan.lanes, False) for _ in range(2))
        plan.add(kernels.GroupNormBackward(x, statistics, dy, dx, dgamma, dbeta, gamma), "dx")
        plan.send(x, dx)
        for name in _learning(plan, node):
            add_batch_sum(plan, node, name, dgamma if name == "weight" else dbeta)

    plan.on_backward(y, add_backward)
    return y


LOWERINGS = {"layer_norm": lower_layer_norm, "group_norm": lower_group_norm}
