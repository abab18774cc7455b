"""Convolution: its geometry, its methods and the choice between them."""

from cnn.graph import shapes, windows
from cnn.graph.node import Node
from cnn.lower.batch_norm import fold
from cnn.lower.conv.geometry import Axis
from cnn.lower.conv.passes import Passes
from cnn.lower.pool import Halving
from cnn.plan.builder import Plan, Value


def _axes(node: Node) -> tuple[Axis, Axis]:
    sizes = zip(
        node.inputs[0].shape[1:],
        windows.conv_shape(node)[1:],
        node.weights["weight"].shape[2:],
        node.arguments["stride"],
        node.arguments["dilation"],
        (before for before, _ in windows.conv_padding(node)),
        strict=True,
    )
    down, across, *_ = *(Axis(*one) for one in sizes), Axis(1, 1, 1, 1, 1, 0)
    return down, across


def conv(plan: Plan, node: Node, x: Value) -> Value:
    """Also does the nodes that are fused with it, in the order batch norm, pool, ReLU."""
    weight, bias = node.weights["weight"], node.weights.get("bias")
    norm, pool, relu = map(node.fused_one, ("batch_norm", "max_pool", "relu"))
    scale, shift = None, bias.storage if bias else None
    if norm:
        scale, shift = fold(plan, norm, shift)
    y = plan.value(node.shape, x.needs_gradient or plan.learns(weight) or plan.learns(bias))
    halving = Halving(plan, pool, y) if pool else None
    passes = Passes(
        plan, weight, _axes(node), node.arguments["groups"], shapes.flops(node), halving
    )
    passes.forward(x, y, scale, shift, bool(relu))

    def add_backward(dy: Value) -> None:
        if plan.learns(weight):
            passes.weight_gradient(plan.recall(x), dy)
        if bias and plan.learns(bias):
            plan.add_sums(plan.kernels.BiasGradient(dy, halving and halving.winners), bias, "dbias")
        if x.needs_gradient:
            dx = plan.value(x.shape)
            passes.input_gradient(dy, dx)
            plan.send(x, dx)

    plan.on_backward(y, add_backward, relu=bool(relu) and not pool)
    return y


LOWERINGS = {"conv": conv}
