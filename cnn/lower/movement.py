"""Operators that only move values."""

import math

from cnn.graph.node import Node
from cnn.plan.builder import Plan, Value


def flatten(plan: Plan, x: Value) -> Value:
    if len(x.shape) == 1:
        return x
    y = plan.value((math.prod(x.shape),), x.needs_gradient)
    plan.add(plan.kernels.Flatten(x, y, False))

    def add_backward(dy: Value) -> None:
        dx = plan.value(x.shape)
        plan.add(plan.kernels.Flatten(dx, dy, True), "dx")
        plan.send(x, dx)

    plan.on_backward(y, add_backward)
    return y


def reshape(plan: Plan, node: Node, x: Value) -> Value:
    if len(node.shape) != 1:
        raise NotImplementedError("reshape")
    return flatten(plan, x)


LOWERINGS = {"reshape": reshape}
