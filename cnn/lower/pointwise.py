"""Functions of one value at a time, and sums."""

from cnn.graph.node import Node
from cnn.plan.builder import Plan, Value

FROM_OUTPUT = ("relu", "sigmoid", "tanh")  # their derivatives are found from y, not x


def activation(plan: Plan, node: Node, x: Value) -> Value:
    if node.op == "hardtanh" and node.arguments != {"low": 0, "high": 6}:
        raise NotImplementedError("hardtanh")
    kind = getattr(plan.kernels, "RELU6" if node.op == "hardtanh" else node.op.upper())
    slope = node.arguments.get("slope", 0)
    y = plan.pointwise(kind, x, x, "", slope=slope)
    kept = y if node.op in FROM_OUTPUT else x

    def add_backward(dy: Value) -> None:
        plan.send(x, plan.pointwise(kind, kept, dy, "dx", backward=True, slope=slope))

    plan.on_backward(y, add_backward)
    return y


def add(plan: Plan, node: Node, a: Value, b: Value) -> Value:
    if a.shape != b.shape:
        raise NotImplementedError("broadcasting")
    relu = bool(node.fused_one("relu"))
    y = plan.pointwise(plan.kernels.ADD_RELU if relu else plan.kernels.ADD, a, b, "")

    def add_backward(dy: Value) -> None:
        plan.send(a, dy)
        plan.send(b, dy)

    plan.on_backward(y, add_backward, relu=relu)
    return y


LOWERINGS = {
    **dict.fromkeys(
        (*FROM_OUTPUT, "leaky_relu", "hardtanh", "silu", "gelu", "gelu_tanh"), activation
    ),
    "add": add,
}
