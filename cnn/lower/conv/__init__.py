"""Convolution, and its transpose: the same three passes, with y and dx exchanged."""

from dataclasses import replace

import numpy as np

from cnn.core.arguments import Shape
from cnn.graph import shapes, windows
from cnn.graph.node import Node
from cnn.lower import batch_norm
from cnn.lower.conv.batch_fold import BatchFold
from cnn.lower.conv.geometry import Axis
from cnn.lower.conv.methods import add_pass
from cnn.lower.conv.passes import Convolution, Direction, Pass, Scale
from cnn.lower.pointwise import NO_ACTIVATION, activation_of, lower_unary
from cnn.lower.pool import Halving
from cnn.lower.rearrange import select
from cnn.plan.builder import Plan, Value

CLAMPS = ("relu", "hardtanh")  # their slope follows from what the epilogue stores


def _axes(node: Node, inputs: Shape, outputs: Shape) -> tuple[Axis, Axis]:
    sizes = zip(
        inputs[1:],
        outputs[1:],
        node.weights["weight"].shape[2:],
        node.arguments["stride"],
        node.arguments["dilation"],
        (before for before, _ in windows.conv_padding(node)),
        strict=True,
    )
    down, across, *_ = *(Axis(*one) for one in sizes), Axis(1, 1, 1, 1, 1, 0)
    return down, across


def convolution_of(plan: Plan, node: Node, x: Value) -> Convolution:
    y = plan.value(windows.conv_shape(node))
    axes = _axes(node, x.shape, y.shape)
    return Convolution(node.weights["weight"], axes, node.arguments["groups"], x, y)


def lower_conv(plan: Plan, node: Node, x: Value, residual: Value | None = None) -> Value:
    conv = _depthwise_on_copies(plan, convolution_of(plan, node, x))
    return _lower(plan, node, conv, conv.x, residual, transposed=False)


def _depthwise_on_copies(plan: Plan, conv: Convolution) -> Convolution:
    """A group with a few times as many outputs as inputs is that many groups, on copies of them."""
    inputs, outputs = conv.x.channels // conv.groups, conv.y.channels // conv.groups
    narrow = outputs * max(axis.stride for axis in conv.axes) < plan.lanes <= conv.y.channels
    if not narrow or outputs == inputs or outputs % inputs or plan.lanes % inputs:
        return conv
    places = np.arange(conv.x.channels).reshape(conv.groups, inputs).repeat(outputs // inputs, 0)
    return replace(conv, groups=len(places), x=select(plan, conv.x, 0, places.ravel()))


def lower_conv_transpose(plan: Plan, node: Node, x: Value, residual: Value | None = None) -> Value:
    y = plan.value(node.shape)
    axes, groups = _axes(node, y.shape, x.shape), node.arguments["groups"]
    conv = Convolution(node.weights["weight"], axes, groups, y, x)
    return _lower(plan, node, conv, x, residual, transposed=True)


def lower_linear_on_channels(plan: Plan, node: Node, x: Value, residual: Value | None) -> Value:
    """A linear layer's weights lie as those of a transposed 1×1 convolution do."""
    down, across = (Axis(size, size, 1, 1, 1, 0) for size in (x.height, x.width))
    conv = Convolution(node.weights["weight"], (down, across), 1, plan.value(node.shape), x)
    return _lower(plan, node, conv, x, residual, transposed=True)


def _lower(
    plan: Plan, node: Node, conv: Convolution, x: Value, residual: Value | None, transposed: bool
) -> Value:
    """Also does the nodes that are fused with it: see cnn/graph/passes/fuse.py."""
    kernels, bias = plan.kernels, node.weights.get("bias")
    forward: Direction = "dx" if transposed else "y"
    backward: Direction = "y" if transposed else "dx"
    norm, pool = node.fused_one("batch_norm"), node.fused_one("max_pool")
    fold = BatchFold(plan, conv, norm) if norm and norm.arguments["from_batch"] else None
    if fold:
        conv, bias, norm = replace(conv, weight=fold.weight), fold.bias, None
    sources = x.needs_gradient or bool(residual and residual.needs_gradient)
    y = plan.value(node.shape, sources or plan.learns(conv.weight) or plan.learns(bias))
    activation = next((one for one in node.fused if one.op in shapes.UNARY), None)
    later = activation if activation and y.needs_gradient and activation.op not in CLAMPS else None
    now = None if later else activation
    function, p, q = activation_of(plan, now) if now else NO_ACTIVATION
    scale, shift, table = None, bias.storage if bias else None, None
    if norm:
        table = batch_norm.fold(plan, norm, bias)
        factors = table[kernels.SCALE, : y.channels]
        scale = Scale(factors, tuple(norm.weights.values()), norm.arguments["eps"])
        shift = table[kernels.SHIFT]
    conv.pool = Halving(plan, pool, y) if pool else None
    argmax = conv.pool.winners if conv.pool else None
    epilogue = kernels.Epilogue(shift, residual, function, p, q, bool(pool), argmax)
    whole = Pass(conv, forward, x, y, plan.training, epilogue, scale)
    # A fold's statistics are those of the unrounded product.
    add_pass(plan, whole, "and pool" if pool else "", may_round=not fold)

    def add_backward(dy: Value) -> None:
        if now and not pool:
            dy = plan.pointwise(f"{now.op}_gradient", y, dy, arguments=(p, q), what=f"{now.op} dx")
        if residual:
            plan.send(residual, dy)
        if table is not None:
            dy = batch_norm.scaled(plan, dy, table)
        if plan.learns(conv.weight):
            pair = (dy, plan.recall(x)) if transposed else (plan.recall(x), dy)
            add_pass(plan, Pass(conv, "dweight", *pair, training=True), "dweight")
        if bias and plan.learns(bias):
            plan.add_sums(kernels.BiasGradient(dy, argmax), bias, "dbias")
        if x.needs_gradient:
            dx = plan.value(x.shape)
            earlier = None if pool else plan.take_gradient(x)  # argmax has no epilogue
            adding = earlier and kernels.Epilogue(residual=earlier)
            add_pass(plan, Pass(conv, backward, dy, dx, training=True, epilogue=adding), "dx")
            plan.send(x, dx)
        if fold:
            fold.add_backward()

    plan.on_backward(y, add_backward)
    return lower_unary(plan, later, y, remakable=bool(fold)) if later else y


LOWERINGS = {"conv": lower_conv, "conv_transpose": lower_conv_transpose}
