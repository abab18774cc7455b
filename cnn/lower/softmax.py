"""Softmax and its logarithm, across the channels."""

from cnn.graph.node import Node
from cnn.lower.rearrange import with_gradients
from cnn.plan.builder import Plan, Value


def lower_softmax(plan: Plan, node: Node, x: Value) -> Value:
    y, logarithm = plan.value(x.shape), node.op == "log_softmax"
    plan.add(plan.kernels.SoftmaxForward(x, y, logarithm))

    def gradient(dy: Value) -> Value:
        dx = plan.value(x.shape)
        plan.add(plan.kernels.SoftmaxBackward(y, dy, dx, logarithm))
        return dx

    return with_gradients(plan, y, (x, gradient))


LOWERINGS = dict.fromkeys(("softmax", "log_softmax"), lower_softmax)
