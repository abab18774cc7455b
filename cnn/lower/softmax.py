"""Softmax and its logarithm, across the channels."""

from functools import partial

from cnn.graph.node import Node
from cnn.lower.broadcast import apply, reduce
from cnn.lower.rearrange import with_gradients
from cnn.plan.builder import Plan, Value


def _across_pixels(plan: Plan, x: Value, axis: int, logarithm: bool) -> Value:
    """The same from pointwise passes, where a lone layer has its pixels in the lanes."""
    f, shape = partial(apply, plan), (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    shifted = f("sub", x, reduce(plan, x, shape, "max"))
    total = reduce(plan, powers := f("exp", shifted), shape)
    y = f("sub", shifted, f("log", total)) if logarithm else f("mul", powers, f("div", 1, total))

    def gradient(dy: Value) -> Value:
        if logarithm:
            minus_total = f("neg", reduce(plan, dy, shape))
            return f("fma", f("exp", y), minus_total, dy)
        return f("mul", f("sub", dy, reduce(plan, dy, shape, times=y)), y)

    return with_gradients(plan, y, (x, gradient))


def lower_softmax(plan: Plan, node: Node, x: Value) -> Value:
    logarithm = node.op == "log_softmax"
    if axis := node.arguments.get("channel_axis"):
        return _across_pixels(plan, x, axis, logarithm)
    y = plan.value(x.shape)
    plan.add(plan.kernels.SoftmaxForward(x, y, logarithm))

    def gradient(dy: Value) -> Value:
        dx = plan.value(x.shape)
        plan.add(plan.kernels.SoftmaxBackward(y, dy, dx, logarithm))
        return dx

    return with_gradients(plan, y, (x, gradient))


LOWERINGS = dict.fromkeys(("softmax", "log_softmax"), lower_softmax)
