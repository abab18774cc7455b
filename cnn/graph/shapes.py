"""The operators, as a table from each one's name to the rule for its result's shape.

A rule also checks the node's arguments and weights. Nodes come from files as well as from code,
and the kernels trust them.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from cnn.core.arguments import LARGEST, Shape, choice, flag, number, numbers, whole_number
from cnn.graph import windows
from cnn.graph.node import Node
from cnn.graph.windows import check_weights

# Functions of one value, with the names of their arguments.
UNARY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("neg", "abs", "sqrt", "rsqrt", "exp", "log", "relu", "sigmoid", "tanh"), ()),
    **dict.fromkeys(("silu", "gelu", "gelu_tanh", "hardswish", "hardsigmoid"), ()),
    **dict.fromkeys(("mish", "softplus"), ()),
    "leaky_relu": ("slope",),
    "elu": ("alpha",),
    "hardtanh": ("low", "high"),
    "clamp": ("low", "high"),
    "pow": ("exponent",),
}
BINARY = ("add", "sub", "mul", "div", "maximum", "minimum", "prelu")
REDUCTIONS = ("mean", "sum", "amax")
POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")


def _input(node: Node) -> Shape:
    (source,) = node.inputs
    return source.shape


def _axis(node: Node) -> int:
    return whole_number("the axis", node.arguments["axis"], 0, len(node.inputs[0].shape) - 1)


def _replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _real(node: Node, name: str) -> None:
    if not isinstance(value := node.arguments[name], int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")


def _constant(node: Node) -> Shape:
    _real(node, "value")
    return (1,) * whole_number("rank", node.arguments["rank"], 0, 32)


def _unary(node: Node) -> Shape:
    for name in UNARY[node.op]:
        _real(node, name)
    return _input(node)


def _binary(node: Node) -> Shape:
    a, b = (source.shape for source in node.inputs)
    if len(a) != len(b) or any(m != n and 1 not in (m, n) for m, n in zip(a, b, strict=True)):
        raise ValueError(f"{node.op} cannot broadcast {batch_text(a)} with {batch_text(b)}")
    return tuple(map(max, a, b))


def _linear(node: Node) -> Shape:
    shape, axis, (outputs, inputs) = _input(node), _axis(node), node.weights["weight"].shape
    if shape[axis] != inputs:
        raise ValueError(f"linear expects {inputs} features, but its input has {shape[axis]}")
    check_weights(node, (outputs,), "bias")
    return _replaced(shape, axis, outputs)


def _batch_norm(node: Node) -> Shape:
    given, channels = node.arguments, _input(node)[:1]
    number("eps", given["eps"])
    number("momentum", given["momentum"] or 0, 0, 1)
    flag("from_batch", given["from_batch"])
    if not {"running_mean", "running_var"} <= node.weights.keys():
        raise ValueError(
            "a batch norm needs running statistics: without them, a sample's output in inference "
            "would depend on the rest of its batch"
        )
    check_weights(node, channels, "weight", "bias", "running_mean", "running_var")
    check_weights(node, (), "num_batches_tracked")
    return _input(node)


def _normalize(node: Node) -> Shape:
    channels = (*_input(node), 1)[0]
    for name, plural in ("mean", "means"), ("std", "deviations"):
        if (count := len(numbers(name, node.arguments[name]))) not in (1, channels):
            raise ValueError(
                f"Normalize has {count} {plural}, but its input has {channels} channels"
            )
    return _input(node)


def _group_norm(node: Node) -> Shape:
    shape, groups = _input(node), whole_number("groups", node.arguments["groups"])
    number("eps", node.arguments["eps"])
    if not shape or shape[0] % groups:
        raise ValueError(f"the channels of {batch_text(shape)} do not split into {groups} groups")
    check_weights(node, shape[:1], "weight", "bias")
    return shape


def _along_axis(node: Node) -> Shape:
    number("eps", node.arguments.get("eps", 0))
    check_weights(node, (_input(node)[_axis(node)],), "weight", "bias")
    return _input(node)


def _dropout(node: Node) -> Shape:
    number("p", node.arguments["p"], 0, 1)
    choice("per", node.arguments["per"], "value", "channel", "sample")
    if node.weights["stream"].stored:
        raise ValueError("dropout needs a stream of its own")
    return _input(node)


def _reshape(node: Node) -> Shape:
    wanted = [whole_number("each size", n, -1, 2**62) for n in node.arguments["shape"]]
    size, shape = math.prod(_input(node)), list(wanted)
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = size // -math.prod(shape)
    if math.prod(shape) != size or min(shape, default=1) < 1:
        raise ValueError(
            f"{batch_text(_input(node))} cannot be reshaped to {batch_text(tuple(wanted))}: each "
            f"sample must keep its {size} values"
        )
    return tuple(shape)


def _expand(node: Node) -> Shape:
    shape, wanted = (
        _input(node),
        tuple(whole_number("each size", n) for n in node.arguments["shape"]),
    )
    if len(shape) != len(wanted) or any(
        m not in (1, n) for m, n in zip(shape, wanted, strict=True)
    ):
        raise ValueError(f"{batch_text(shape)} cannot be expanded to {batch_text(wanted)}")
    return wanted


def _permute(node: Node) -> Shape:
    shape, axes = _input(node), node.arguments["axes"]
    if sorted(axes) != list(range(len(shape))):
        raise ValueError(f"permute must list each axis of {batch_text(shape)} once")
    return tuple(shape[axis] for axis in axes)


def slice_range(node: Node) -> range:
    """The places along its axis that a slice takes."""
    given = node.arguments
    step = whole_number("a slice's step", given["step"])
    return range(node.inputs[0].shape[_axis(node)])[given["start"] : given["stop"] : step]


def _slice(node: Node) -> Shape:
    return _replaced(_input(node), _axis(node), len(slice_range(node)))


def _cat(node: Node) -> Shape:
    shapes, axis = [source.shape for source in node.inputs], _axis(node)
    if len({(len(shape), _replaced(shape, axis, 0)) for shape in shapes}) > 1:
        listed = " and ".join(map(batch_text, dict.fromkeys(shapes)))
        raise ValueError(f"cat along dim={axis + 1} needs the other sizes equal, not {listed}")
    return _replaced(shapes[0], axis, sum(shape[axis] for shape in shapes))


def _pad(node: Node) -> Shape:
    mode = choice("mode", node.arguments["mode"], "constant", "reflect", "replicate", "circular")
    _real(node, "value")
    shape = []
    for size, (before, after) in zip(_input(node), node.arguments["padding"], strict=True):
        most = {"reflect": size - 1, "circular": size}.get(mode, LARGEST)
        for side in before, after:
            whole_number(f"{mode} padding of {size} pixels", side, 0, most)
        shape.append(before + size + after)
    return tuple(shape)


def _reduce(node: Node) -> Shape:
    shape, axes = _input(node), node.arguments["axes"]
    if len({whole_number("each axis", axis, 0, len(shape) - 1) for axis in axes}) < len(axes):
        raise ValueError(f"{node.op} is given an axis twice")
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _interpolate(node: Node) -> Shape:
    given, sizes = node.arguments, windows.spatial_shape(node)
    choice("mode", given["mode"], "nearest", "nearest-exact", "linear")
    flag("align_corners", given["align_corners"])
    if (given["size"] is None) == (given["scale_factor"] is None):
        raise ValueError("give either size or scale_factor")
    wanted = given["size"] or [
        math.floor(size * number("scale_factor", scale))
        for size, scale in zip(sizes, given["scale_factor"], strict=True)
    ]
    return _input(node)[0], *(whole_number("size", n) for n, _ in zip(wanted, sizes, strict=True))


SHAPES: dict[str, Callable[[Node], Shape]] = {
    "constant": _constant,
    "weight": lambda node: node.weights["value"].shape,
    "conv": windows.conv_shape,
    "conv_transpose": windows.conv_transpose_shape,
    "linear": _linear,
    **dict.fromkeys(("max_pool", "avg_pool"), windows.pool_shape),
    **dict.fromkeys(("adaptive_avg_pool", "adaptive_max_pool"), windows.adaptive_pool_shape),
    "batch_norm": _batch_norm,
    "normalize": _normalize,
    "group_norm": _group_norm,
    **dict.fromkeys(("layer_norm", "softmax", "log_softmax"), _along_axis),
    "dropout": _dropout,
    **dict.fromkeys(UNARY, _unary),
    **dict.fromkeys(BINARY, _binary),
    "detach": _input,
    "reshape": _reshape,
    "expand": _expand,
    "permute": _permute,
    "slice": _slice,
    "cat": _cat,
    "pad": _pad,
    **dict.fromkeys(REDUCTIONS, _reduce),
    "interpolate": _interpolate,
    "numpy": lambda node: tuple(node.arguments["layer"].output_shape(_input(node))),
}


def shape_of(node: Node) -> Shape:
    shape = SHAPES[node.op](node)
    if min(shape, default=1) < 1:
        given = " and ".join(str(source.shape) for source in node.inputs)
        raise ValueError(f"{node.kind or node.op} turns {given} into {shape}, which is empty")
    return shape


def flops(node: Node) -> int:
    """The multiplications and additions of a convolution or linear layer, for one sample."""
    if node.op == "numpy":
        return int(node.arguments["layer"].flops(node.inputs[0].shape))
    if node.op not in ("conv", "conv_transpose", "linear"):
        return 0
    # Each value of the smaller side meets one row of the weights. `fused` may have changed `shape`.
    side = node.inputs[0].shape if node.op == "conv_transpose" else SHAPES[node.op](node)
    return 2 * math.prod(side) * math.prod(node.weights["weight"].shape[1:])


def batch_text(shape: Shape) -> str:
    return f"({', '.join(map(str, ('N', *shape)))})"


def make(op: str, *inputs: Node, **arguments: Any) -> Node:
    """A node that no trace has made."""
    node = Node(op, inputs, arguments)
    node.shape = shape_of(node)
    return node


@lru_cache(maxsize=64)  # a lone layer asks on every call
def inverse(axes: Shape) -> Shape:
    """The permutation that undoes `axes`."""
    return tuple(map(axes.index, range(len(axes))))
