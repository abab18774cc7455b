"""Dropout. The backward pass draws the same mask again."""

import numpy as np

from cnn.graph.node import Node
from cnn.plan.builder import Plan, Value


def dropout(plan: Plan, node: Node, x: Value) -> Value:
    key, p, per = np.zeros(1, np.int64), node.arguments["p"], node.arguments["per"]
    if per == "sample":
        raise NotImplementedError("dropout of whole samples")
    plan.add_setup(plan.kernels.DrawKey(node.weights["stream"].storage, key), "key")

    def masked(source: Value, what: str) -> Value:
        target = plan.value(x.shape, source.needs_gradient)
        plan.add(plan.kernels.Dropout(source, target, key, p, per == "channel"), what)
        return target

    y = masked(x, "")
    plan.on_backward(y, lambda dy: plan.send(x, masked(dy, "dx")))
    return y


LOWERINGS = {"dropout": dropout}
