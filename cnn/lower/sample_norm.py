"""Normalisation by a sample's own statistics: layer norm, and group and instance norm."""

from typing import Any

from cnn.core.arrays import Array
from cnn.graph.node import Node
from cnn.lower.batch_norm import PixelPasses, has_dear_slope
from cnn.lower.broadcast import add_batch_sum
from cnn.lower.pointwise import NO_ACTIVATION, activation_of
from cnn.plan.builder import Plan, Value
from cnn_ext.engine import MAX_PIECES

BAND_REALS, BAND_PIXELS = 16384, 96  # a band has at least so many of each, to repay its sums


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
    if plan.planar:
        return _group_norm_of_planes(plan, node, x)
    kernels, groups, pixels = plan.kernels, node.arguments["groups"], x.height * x.width
    gamma, beta = _gamma_and_beta(plan, node, x.channels)
    table = Value(plan.batch, (x.channels, kernels.NORM_TABLE_ROWS), plan.lanes, False)
    activation = activation_of(plan, node.fused[0]) if node.fused else NO_ACTIVATION
    passes = PixelPasses(kernels, table, True, activation)

    def add_in_bands(op: Any, what: str = "") -> Any:
        sums = op.in_bands(max(min(x.size // BAND_REALS, pixels // BAND_PIXELS, MAX_PIECES), 1))
        plan.add(op, what)
        return sums

    tensors = add_in_bands(passes.moments(x, None), "statistics"), table
    plan.add(kernels.GroupStatistics(tensors, groups, gamma, beta, node.arguments["eps"]), "table")
    y = plan.value(x.shape, x.needs_gradient or bool(_learning(plan, node)))
    add_in_bands(passes.forward(x, y))

    def add_backward(dy: Value) -> None:
        copy = plan.value(x.shape) if x.needs_gradient and has_dear_slope(node) else None
        sums = add_in_bands(passes.gradient_sums(x, copy or dy, dy), "sums")
        found = _gradients_of_samples(plan, x.channels)
        tensors = sums, table, found["weight"], found["bias"]
        plan.add(kernels.GroupGradients(tensors, groups, gamma, pixels), "sums")
        for name in _learning(plan, node):
            add_batch_sum(plan, node, name, found[name])
        if x.needs_gradient:
            dx = plan.value(x.shape)
            add_in_bands(passes.backward(x, copy or dy, dx, bool(copy)), "dx")
            plan.send(x, dx)

    plan.on_backward(y, add_backward)
    return y


def _gradients_of_samples(plan: Plan, channels: int) -> dict[str, Value]:
    return {name: Value(plan.batch, (channels,), plan.lanes, False) for name in ("weight", "bias")}


def _group_norm_of_planes(plan: Plan, node: Node, x: Value) -> Value:
    kernels, (gamma, beta) = plan.kernels, _gamma_and_beta(plan, node, x.height)
    statistics, y = plan.value((2, node.arguments["groups"])), plan.value(x.shape, True)
    plan.add(kernels.GroupNormForward(x, statistics, y, gamma, beta, node.arguments["eps"]))

    def add_backward(dy: Value) -> None:
        dx, found = plan.value(x.shape), _gradients_of_samples(plan, x.height)
        dgamma, dbeta = found["weight"], found["bias"]
        plan.add(kernels.GroupNormBackward(x, statistics, dy, dx, dgamma, dbeta, gamma), "dx")
        plan.send(x, dx)
        for name in _learning(plan, node):
            add_batch_sum(plan, node, name, found[name])

    plan.on_backward(y, add_backward)
    return y


LOWERINGS = {"layer_norm": lower_layer_norm, "group_norm": lower_group_norm}
