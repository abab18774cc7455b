"""Normalisation by a sample's own statistics: layer norm, and group and instance norm."""

import math
from functools import partial

from cnn.core.arrays import Array
from cnn.graph.node import Node
from cnn.lower.broadcast import add_batch_sum, apply, expand, per_channel, reduce
from cnn.lower.rearrange import reshape
from cnn.plan.builder import Plan, Value


def _gamma_and_beta(plan: Plan, node: Node, x: Value) -> tuple[Array, Array]:
    gamma, beta = (node.weights.get(name) for name in ("weight", "bias"))
    ones, zeros = plan.zeros(2, x.pitch)
    ones[:] = 1
    return gamma.storage if gamma else ones, beta.storage if beta else zeros


def _learning(plan: Plan, node: Node) -> list[str]:
    return [name for name, parameter in node.weights.items() if plan.learns(parameter)]


def lower_layer_norm(plan: Plan, node: Node, x: Value) -> Value:
    (gamma, beta), eps = _gamma_and_beta(plan, node, x), node.arguments["eps"]
    y = plan.value(x.shape, x.needs_gradient or bool(_learning(plan, node)))
    plan.add(plan.kernels.LayerNormForward(x, y, gamma, beta, eps))

    def add_backward(dy: Value) -> None:
        dx = plan.value(x.shape)
        plan.add(op := plan.kernels.LayerNormBackward(x, dy, dx, gamma, eps), "dx")
        plan.send(x, dx)
        if plan.learns(node.weights.get("weight")):
            gradient = plan.gradient_of(node.weights["weight"])[None]
            plan.add_last(plan.kernels.AddSums(op.sums, gradient), "dweight")
        if plan.learns(node.weights.get("bias")):
            plan.add_sums(plan.kernels.BiasGradient(dy), node.weights["bias"], "dbias")

    plan.on_backward(y, add_backward)
    return y


def lower_group_norm(plan: Plan, node: Node, x: Value) -> Value:
    """With means over a group, d = x - mean(x), r = 1 / sqrt(mean(d²) + eps) and g = gamma dy:

    y = gamma r d + beta          dx = r (g - mean(g) - d r² mean(g d))
    """
    f, groups = partial(apply, plan), node.arguments["groups"]
    gamma, beta = (per_channel(plan, row, x) for row in _gamma_and_beta(plan, node, x))

    def over_pixels(value: Value) -> Value:
        return reduce(plan, value, gamma.shape)

    def mean(sums: Value) -> Value:
        """Each channel gets its group's, from the sums over each channel's pixels."""
        if groups < x.channels:
            grouped = reshape(plan, sums, (groups, x.channels // groups))
            totals = expand(plan, reduce(plan, grouped, (groups, 1)), grouped.shape)
            sums = reshape(plan, totals, sums.shape)
        return f("mul", sums, groups / math.prod(x.shape))

    centre = mean(over_pixels(x))
    deviation = partial(f, "sub", x, centre)  # made again at each use, and so never stored
    variance = mean(over_pixels(f("mul", *[deviation()] * 2)))
    r = f("rsqrt", f("add", variance, node.arguments["eps"]))
    scale = f("mul", r, gamma)
    y = f("add", f("mul", deviation(), scale), beta)
    y.needs_gradient = x.needs_gradient or bool(_learning(plan, node))

    def add_backward(dy: Value) -> None:
        dbeta = over_pixels(dy)
        dgamma = f("mul", over_pixels(f("mul", dy, deviation())), r)
        for name in _learning(plan, node):
            add_batch_sum(plan, node, name, dgamma if name == "weight" else dbeta)
        if x.needs_gradient:
            shift = f("mul", mean(f("mul", dbeta, gamma)), r)
            slope = f("mul", f("mul", mean(f("mul", dgamma, gamma)), r), r)
            correction = f("add", f("mul", deviation(), slope), shift)
            plan.send(x, f("sub", f("mul", dy, scale), correction))

    plan.on_backward(y, add_backward)
    return y


LOWERINGS = {"layer_norm": lower_layer_norm, "group_norm": lower_group_norm}
