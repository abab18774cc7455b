"""The graph's operators as ONNX nodes. Each entry takes the builder, the node and its inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cnn.formats.onnx.writing import windows
from cnn.formats.onnx.writing.builder import Builder
from cnn.graph.node import Node

Writer = Callable[..., str]

SAME_INPUTS = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "maximum": "Max", "minimum": "Min",
    "prelu": "PRelu", "neg": "Neg", "abs": "Abs", "sqrt": "Sqrt", "exp": "Exp", "log": "Log",
    "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "gelu": "Gelu", "hardswish": "HardSwish",
    "mish": "Mish", "softplus": "Softplus",
}  # fmt: skip
PAD_MODES = {"replicate": "edge", "circular": "wrap"}


def _plain(operator: str, **attributes: Any) -> Writer:
    return lambda out, node, *inputs: out.node(operator, *inputs, **attributes)


def _with_alpha(operator: str, name: str) -> Writer:
    return lambda out, node, x: out.node(operator, x, alpha=float(node.arguments[name]))


def _with_numbers(operator: str, *names: str) -> Writer:
    return lambda out, node, x: out.node(
        operator, x, *(out.constant(node.arguments[name]) for name in names)
    )


def _along_axis(operator: str) -> Writer:
    return lambda out, node, *inputs: out.node(operator, *inputs, axis=node.arguments["axis"] + 1)


def _reduction(operator: str) -> Writer:
    return lambda out, node, x: out.node(
        operator, x, out.sizes(axis + 1 for axis in node.arguments["axes"]), noop_with_empty_axes=1
    )


def _constant(out: Builder, node: Node) -> str:
    value, shape = out.given(node, "value"), (1, *node.shape)
    if isinstance(value, int | float):
        return out.constant(np.full(shape, value))
    return out.node("Reshape", out.number(value, np.float32), out.sizes(shape))


def _on_last_axis(write: Writer) -> Writer:
    def moved(out: Builder, node: Node, x: str) -> str:
        order = list(range(len(node.shape) + 1))
        order.append(order.pop(node.arguments["axis"] + 1))
        if order == sorted(order):
            return write(out, node, x)
        y = write(out, node, out.node("Transpose", x, perm=order))
        return out.node("Transpose", y, perm=np.argsort(order).tolist())

    return moved


def _linear(out: Builder, node: Node, x: str) -> str:
    weight, bias = out.weight(node, "weight"), out.weight(node, "bias")
    if len(node.shape) == 1:
        return out.node("Gemm", x, *weight, *bias, transB=1)
    y = out.node("MatMul", x, out.node("Transpose", *weight))
    return out.node("Add", y, *bias) if bias else y


def _layer_norm(out: Builder, node: Node, x: str) -> str:
    ones = np.ones(node.shape[node.arguments["axis"]])
    weights = *out.weight(node, "weight", ones), *out.weight(node, "bias")
    return out.node("LayerNormalization", x, *weights, epsilon=float(node.arguments["eps"]))


def _affine(out: Builder, node: Node) -> list[str]:
    ones = np.ones(node.shape[0])
    return [*out.weight(node, "weight", ones), *out.weight(node, "bias", 0 * ones)]


def _batch_norm(out: Builder, node: Node, x: str) -> str:
    weights = (
        *_affine(out, node),
        *out.weight(node, "running_mean"),
        *out.weight(node, "running_var"),
    )
    return out.node("BatchNormalization", x, *weights, epsilon=float(node.arguments["eps"]))


def _group_norm(out: Builder, node: Node, x: str) -> str:
    """Few runtimes have GroupNormalization, so each group is normalised as one long channel."""
    groups, eps = node.arguments["groups"], float(node.arguments["eps"])
    if groups == node.shape[0] and len(node.shape) > 1:
        return out.node("InstanceNormalization", x, *_affine(out, node), epsilon=eps)
    plain = out.constant([1] * groups), out.constant([0] * groups)
    rows = out.node("Reshape", x, out.sizes([0, groups, -1]))
    y = out.node("InstanceNormalization", rows, *plain, epsilon=eps)
    y = out.node("Reshape", y, out.node("Shape", x))
    for operator, name in ("Mul", "weight"), ("Add", "bias"):
        for weight in out.weight(node, name):
            per_channel = out.node("Reshape", weight, out.sizes(_per_channel(node)))
            y = out.node(operator, y, per_channel)
    return y


def _per_channel(node: Node) -> tuple[int, ...]:
    return (-1, *[1] * (len(node.shape) - 1))


def _normalize(out: Builder, node: Node, x: str) -> str:
    for operator, name in ("Sub", "mean"), ("Div", "std"):
        values = np.reshape(node.arguments[name], _per_channel(node))
        x = out.node(operator, x, out.constant(values))
    return x


def _reshape(out: Builder, node: Node, x: str) -> str:
    if len(node.shape) == 1:
        return out.node("Flatten", x, axis=1)
    return out.node("Reshape", x, out.sizes([0, *out.given(node, "shape")]))


def _slice(out: Builder, node: Node, x: str) -> str:
    start, stop, step = (out.given(node, name) for name in ("start", "stop", "step"))
    bounds = 0 if start is None else start, 2**63 - 1 if stop is None else stop
    numbers = *bounds, node.arguments["axis"] + 1, step
    return out.node("Slice", x, *(out.sizes([number]) for number in numbers))


def _pad(out: Builder, node: Node, x: str) -> str:
    pads, mode = windows.pads([(0, 0), *out.given(node, "padding")]), node.arguments["mode"]
    value = out.constant(node.arguments["value"])
    return out.node("Pad", x, out.sizes(pads), value, mode=PAD_MODES.get(mode, mode))


WRITERS: dict[str, Writer] = {
    **{op: _plain(operator) for op, operator in SAME_INPUTS.items()},
    "constant": _constant,
    "weight": lambda out, node: out.node("Unsqueeze", *out.weight(node, "value"), out.sizes([0])),
    "detach": lambda out, node, x: x,
    **dict.fromkeys(("conv", "conv_transpose"), windows.convolution),
    **dict.fromkeys(("max_pool", "avg_pool"), windows.pool),
    **dict.fromkeys(("adaptive_avg_pool", "adaptive_max_pool"), windows.adaptive_pool),
    "interpolate": windows.interpolate,
    "linear": _on_last_axis(_linear),
    "layer_norm": _on_last_axis(_layer_norm),
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "normalize": _normalize,
    "softmax": _along_axis("Softmax"),
    "log_softmax": _along_axis("LogSoftmax"),
    "rsqrt": lambda out, node, x: out.node("Reciprocal", out.node("Sqrt", x)),
    "silu": lambda out, node, x: out.node("Mul", x, out.node("Sigmoid", x)),
    "gelu_tanh": _plain("Gelu", approximate="tanh"),
    "hardsigmoid": _plain("HardSigmoid", alpha=1 / 6),
    "leaky_relu": _with_alpha("LeakyRelu", "slope"),
    "elu": _with_alpha("Elu", "alpha"),
    **dict.fromkeys(("hardtanh", "clamp"), _with_numbers("Clip", "low", "high")),
    "pow": _with_numbers("Pow", "exponent"),
    "mean": _reduction("ReduceMean"),
    "sum": _reduction("ReduceSum"),
    "amax": _reduction("ReduceMax"),
    "reshape": _reshape,
    "expand": lambda out, node, x: out.node("Expand", x, out.sizes([1, *out.given(node, "shape")])),
    "permute": lambda out, node, x: out.node(
        "Transpose", x, perm=[0, *(axis + 1 for axis in node.arguments["axes"])]
    ),
    "slice": _slice,
    "cat": _along_axis("Concat"),
    "pad": _pad,
}
