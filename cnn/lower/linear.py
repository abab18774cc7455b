"""The fully connected layer."""

from cnn.core.parameter import Parameter
from cnn.graph.node import Node
from cnn.lower.conv import lower_linear_on_channels
from cnn.lower.conv.costs import CACHED_BYTES
from cnn.lower.rearrange import flatten
from cnn.plan.builder import Plan, Value

UPDATE_AS_IT_GOES = 2**22  # weights; a smaller gradient is still in cache when it is read


def _reads_image(plan: Plan, x: Value, outputs: int) -> bool:
    """Whether putting the weights in the image's order is less work than flattening it."""
    most_outputs = plan.batch // 4 if plan.training else 32
    return len(x.shape) > 1 and x.channels == x.pitch and outputs <= most_outputs


def _repays_packing(plan: Plan, weight: Parameter) -> bool:
    """Many samples do. For weights that stay put, so does halving them in bfloat16."""
    if plan.training:
        return min(plan.batch, weight.shape[0]) >= 128 and plan.batch * weight.size >= 2**24
    halved = plan.bfloat16 and 4 * weight.size > CACHED_BYTES
    return weight.shape[0] >= 32 and (plan.batch >= 64 or halved)


def linear(plan: Plan, node: Node, x: Value, residual: Value | None = None) -> Value:
    """With the argument `flattens`, it also does the flatten before it."""
    kernels, weight, bias = plan.kernels, node.weights["weight"], node.weights.get("bias")
    if not node.arguments.get("flattens"):
        if len(x.shape) > 1:
            return lower_linear_on_channels(plan, node, x, residual)
    elif not _reads_image(plan, x, weight.shape[0]):
        plan.name = node.label + " flatten"
        x, plan.name = flatten(plan, x), node.label
    flops, flat, relu = 2 * weight.size, len(x.shape) == 1, bool(node.fused_one("relu"))
    if flat and _repays_packing(plan, weight):
        return lower_linear_on_channels(plan, node, x, None)
    y = plan.value(node.shape, x.needs_gradient or plan.learns(weight) or plan.learns(bias))
    matrix, shift = weight.storage if flat else weight.zeros(), bias.storage if bias else None
    if not flat:
        plan.add_setup(kernels.ReorderWeights(weight.storage, matrix, x, False), "pack")
    plan.add(kernels.LinearForward(x, y, matrix, shift, relu), "", flops)

    def add_backward(dy: Value) -> None:
        if relu:
            dy = plan.pointwise("relu_gradient", y, dy, what="relu dx")
        if plan.learns(weight):
            gradient = plan.gradient_of(weight)
            reordered = gradient if flat else weight.zeros()
            plan.add_last(op := kernels.LinearWeightGradient(x, dy, reordered), "dweight", flops)
            if reordered is weight.gradient and weight.size >= UPDATE_AS_IT_GOES:
                plan.updaters[weight] = op
            if not flat:
                unpack = kernels.ReorderWeights(gradient, reordered, x, True)
                plan.add_last(unpack, "dweight", after=True)
        if bias and plan.learns(bias):
            plan.add_sums(kernels.BiasGradient(dy), bias, "dbias")
        if x.needs_gradient:
            dx = plan.value(x.shape)
            plan.add(kernels.LinearBackward(dy, dx, matrix), "dx", flops)
            plan.send(x, dx)

    plan.on_backward(y, add_backward)
    return y


LOWERINGS = {"linear": linear}
