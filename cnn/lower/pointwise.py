"""Activations and arithmetic, as formulas. The plan joins neighbours into one pass over memory."""

import math
from collections.abc import Callable
from functools import partial

from cnn.graph.node import Node
from cnn.graph.shapes import BINARY, UNARY
from cnn.lower.broadcast import apply, constant, expand, reduce
from cnn.lower.rearrange import with_gradients
from cnn.plan.builder import Plan, Value

Rule = Callable[[Value], Value]
NO_ACTIVATION = -1, 0, 0
TWO_SLOPES = ("relu", "leaky_relu", "hardtanh", "hardsigmoid")  # as in slopes.pyx


def activation_of(plan: Plan, node: Node) -> tuple[int, float, float]:
    """The function and arguments that activations.pxd takes, for any unary node but a power."""
    p, q, *_ = *(node.arguments[name] for name in UNARY[node.op]), 0, 0
    return getattr(plan.kernels, node.op.upper()), p, q


def lower_unary(plan: Plan, node: Node, x: Value, *, remakable: bool = False) -> Value:
    if node.op == "pow":
        return _power(plan, x, node.arguments["exponent"])
    function, *arguments = activation_of(plan, node)
    if node.op in TWO_SLOPES and x.needs_gradient and not plan.padded:
        return _keeping_bits(plan, x, function, *arguments)
    make = partial(plan.pointwise, node.op, x, arguments=arguments)
    y = plan.remakable(make) if remakable else make()
    kept = y if plan.kernels.follows_from_output(function) else x
    gradient = partial(plan.pointwise, f"{node.op}_gradient", kept, arguments=arguments)
    return with_gradients(plan, y, (x, gradient))


def _keeping_bits(plan: Plan, x: Value, function: int, p: float, q: float) -> Value:
    runs = math.ceil(x.size / (plan.lanes * plan.kernels.SLOPE_RUN))
    sides = plan.value((runs * plan.lanes,))

    def through(source: Value, backward: bool) -> Value:
        target = plan.value(x.shape)
        plan.add(plan.kernels.Slopes(source, sides, target, function, p, q, backward))
        return target

    return with_gradients(plan, through(x, False), (x, partial(through, backward=True)))


def _power(plan: Plan, x: Value, exponent: float) -> Value:
    def power(n: float) -> Value:
        if n in (1, 2, 3, 4):
            return apply(plan, "mul", x, 1 if n == 1 else x if n == 2 else power(n - 1))
        if n == 0:
            return expand(plan, constant(plan, 1, len(x.shape)), x.shape)
        if root := {0.5: "sqrt", -0.5: "rsqrt"}.get(n):
            return plan.pointwise(root, x)
        return plan.pointwise("pow", x, arguments=[n, {0.0: 1.0, 1.0: -1.0}.get(n % 2, math.nan)])

    def gradient(dy: Value) -> Value:
        scaled = plan.pointwise("scale_by", dy, arguments=[exponent])
        return apply(plan, "mul", scaled, power(exponent - 1)) if exponent else scaled

    return with_gradients(plan, power(exponent), (x, gradient))


def lower_binary(plan: Plan, node: Node, a: Value, b: Value) -> Value:
    f = partial(apply, plan)
    y = f(node.op, a, b)
    along: dict[str, tuple[Rule, Rule]] = {
        "add": (lambda dy: dy, lambda dy: dy),
        "sub": (lambda dy: dy, lambda dy: f("neg", dy)),
        "mul": (lambda dy: f("mul", dy, plan.recall(b)), lambda dy: f("mul", dy, plan.recall(a))),
        "div": (lambda dy: f("div", dy, b), lambda dy: f("neg", f("mul", dy, f("div", y, b)))),
        "maximum": (
            lambda dy: f("mul", dy, f("maximum_slope", a, b)),
            lambda dy: f("mul", dy, f("maximum_slope", b, a)),
        ),
        "minimum": (
            lambda dy: f("mul", dy, f("maximum_slope", b, a)),
            lambda dy: f("mul", dy, f("maximum_slope", a, b)),
        ),
        "prelu": (
            lambda dy: f("mul", dy, f("prelu_slope", a, b)),
            lambda dy: f("mul", dy, f("minimum", a, 0)),
        ),
    }
    along_a, along_b = along[node.op]
    with_gradients(
        plan,
        y,
        (a, lambda dy: reduce(plan, along_a(dy), a.shape)),
        (b, lambda dy: reduce(plan, along_b(dy), b.shape)),
    )
    return lower_unary(plan, node.fused[0], y) if node.fused else y


LOWERINGS = dict.fromkeys(UNARY, lower_unary) | dict.fromkeys(BINARY, lower_binary)
