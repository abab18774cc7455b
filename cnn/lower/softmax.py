"""Softmax, across the channels."""

from cnn.graph.node import Node
from cnn.plan.builder import Plan, Value


def softmax(plan: Plan, node: Node, x: Value) -> Value:
    y = plan.value(x.shape, x.needs_gradient)
    plan.add(plan.kernels.SoftmaxForward(x, y))

    def add_backward(dy: Value) -> None:
        dx = plan.value(x.shape)
        plan.add(plan.kernels.SoftmaxBackward(y, dy, dx), "dx")
        plan.send(x, dx)

    plan.on_backward(y, add_backward)
    return y


LOWERINGS = {"softmax": softmax}
