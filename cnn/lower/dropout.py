"""Dropout. The backward pass draws the same mask again."""

import numpy as np

from cnn.graph.node import Node
from cnn.lower.broadcast import apply, constant, expand, one_per_channel
from cnn.lower.rearrange import with_gradients
from cnn.plan.builder import Plan, Value


def lower_dropout(plan: Plan, node: Node, x: Value) -> Value:
    key, p, per = np.zeros(1, np.int64), node.arguments["p"], node.arguments["per"]
    plan.add_setup(plan.kernels.DrawKey(node.weights["stream"].storage, key), "key")

    def masked(source: Value) -> Value:
        target = plan.value(source.shape)
        plan.add(plan.kernels.Dropout(source, target, key, p))
        return target

    if per == "value":
        return with_gradients(plan, masked(x), (x, masked))
    one = constant(plan, 1, len(x.shape))
    mask = masked(expand(plan, one, one_per_channel(node)) if per == "channel" else one)
    y = apply(plan, "mul", x, mask)
    return with_gradients(plan, y, (x, lambda dy: apply(plan, "mul", dy, mask)))


LOWERINGS = {"dropout": lower_dropout}
