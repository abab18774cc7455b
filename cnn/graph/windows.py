"""The geometry of convolutions and pools: their arguments, padding and numbers of outputs."""

from typing import Any

from cnn.core.arguments import Pair, Shape, flag, optional_size, whole_number, window_sizes
from cnn.graph.node import Node


def spatial_shape(node: Node) -> Shape:
    shape = node.inputs[0].shape
    if len(shape) not in (2, 3):
        raise ValueError(f"{_title(node)} takes 1-D or 2-D samples with channels, not {shape}")
    return shape[1:]


def window(node: Node, name: str, low: int = 1) -> Shape:
    """An argument that has a number for each spatial axis."""
    if len(value := node.arguments[name]) != (axes := len(spatial_shape(node))):
        raise ValueError(f"{_title(node)} has a {name} of {value} for a {axes}-D input")
    return window_sizes(name, value, axes, low)


def reach(node: Node) -> Shape:
    """How many pixels one window spans."""
    kernel = node.weights["weight"].shape[2:] if node.weights else window(node, "kernel_size")
    dilation = window(node, "dilation") if "dilation" in node.arguments else (1,) * len(kernel)
    return tuple(step * (size - 1) + 1 for size, step in zip(kernel, dilation, strict=True))


def conv_padding(node: Node) -> tuple[Pair, ...]:
    """(before, after) for each axis. "same" gives ceil(n / stride) outputs."""
    sizes, padding = spatial_shape(node), node.arguments["padding"]
    if padding != "same":
        pairs: Any = [window_sizes("padding", pair, 2, 0) for pair in padding]
        return tuple(pair for pair, _ in zip(pairs, sizes, strict=True))
    totals = (
        max((-(-size // stride) - 1) * stride + span - size, 0)
        for size, stride, span in zip(sizes, window(node, "stride"), reach(node), strict=True)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def _conv_channels(node: Node, *, transposed: bool) -> int:
    """Checks the weights against the input, and returns the number of output channels."""
    weight, given = node.weights["weight"].shape, node.inputs[0].shape
    groups = whole_number("groups", node.arguments["groups"])
    if len(weight) != len(spatial_shape(node)) + 2 or weight[0] % groups or min(weight) < 1:
        raise ValueError(f"a weight of shape {weight} in {groups} groups cannot take {given}")
    outputs, inputs = weight[0], weight[1] * groups
    if transposed:
        outputs, inputs = inputs, outputs
    if given[0] != inputs:
        raise ValueError(f"{_title(node)} expects {inputs} channels, but its input has {given[0]}")
    check_weights(node, (outputs,), "bias")
    return outputs


def check_weights(node: Node, shape: Shape, *names: str) -> None:
    for name in names:
        if name in node.weights and (found := node.weights[name].shape) != shape:
            raise ValueError(f"{_title(node)} needs a {name} of shape {shape}, not {found}")


def conv_shape(node: Node) -> Shape:
    shape = [_conv_channels(node, transposed=False)]
    axes = zip(
        spatial_shape(node), conv_padding(node), reach(node), window(node, "stride"), strict=True
    )
    for axis, (size, padding, span, stride) in enumerate(axes):
        if size + sum(padding) < span:
            raise _too_small(node, "kernel", axis, span, size + sum(padding))
        shape.append((size + sum(padding) - span) // stride + 1)
    return tuple(shape)


def conv_transpose_shape(node: Node) -> Shape:
    shape, extras = [_conv_channels(node, transposed=True)], window(node, "output_padding", 0)
    if node.arguments["padding"] == "same":
        raise ValueError("a transposed convolution's padding must be numbers")
    for axis, (size, stride) in enumerate(
        zip(spatial_shape(node), window(node, "stride"), strict=True)
    ):
        if extras[axis] >= max(stride, window(node, "dilation")[axis]):
            raise ValueError("output_padding must be smaller than the stride or the dilation")
        cropped = sum(conv_padding(node)[axis])
        shape.append((size - 1) * stride + reach(node)[axis] + extras[axis] - cropped)
    return tuple(shape)


def pool_shape(node: Node) -> Shape:
    shape, ceil_mode = [node.inputs[0].shape[0]], flag("ceil_mode", node.arguments["ceil_mode"])
    kernel, paddings = window(node, "kernel_size"), window(node, "padding", 0)
    check_pool(kernel, paddings, takes_largest=node.op == "max_pool")
    optional_size("divisor_override", node.arguments.get("divisor_override"))
    axes = zip(spatial_shape(node), paddings, reach(node), window(node, "stride"), strict=True)
    for axis, (size, padding, span, stride) in enumerate(axes):
        count = (size + 2 * padding - span + (stride - 1) * ceil_mode) // stride + 1
        if ceil_mode and (count - 1) * stride >= size + padding:
            count -= 1  # the last window would start in the padding
        if count < 1:
            raise _too_small(node, "window", axis, span, size + 2 * padding)
        shape.append(count)
    return tuple(shape)


def check_pool(kernel: Shape, padding: Shape, *, takes_largest: bool) -> None:
    if any(2 * pad > size for pad, size in zip(padding, kernel, strict=True)):
        raise ValueError(f"padding {padding} must be at most half of kernel_size {kernel}")
    if takes_largest and kernel[0] * (*kernel, 1)[1] > 2**24:  # places are counted in float32
        raise ValueError(f"kernel_size {kernel} covers more than 2^24 pixels")


def adaptive_pool_shape(node: Node) -> Shape:
    wanted = zip(node.arguments["output_size"], spatial_shape(node), strict=True)
    return node.inputs[0].shape[0], *(optional_size("output_size", w) or size for w, size in wanted)


def halves(pool: Node) -> bool:
    """Whether `pool` takes the largest of whole 2×2 squares, each side by side with the next."""
    given = pool.arguments
    if pool.op != "max_pool" or not given["kernel_size"] == given["stride"] == (2, 2):
        return False
    ragged = given["ceil_mode"] and any(size % 2 for size in spatial_shape(pool))
    return given["dilation"] == (1, 1) and given["padding"] == (0, 0) and not ragged


def _title(node: Node) -> str:
    return node.kind or node.op


def _too_small(node: Node, what: str, axis: int, span: int, size: int) -> ValueError:
    side = ("height", "width")[axis] if len(spatial_shape(node)) == 2 else "length"
    return ValueError(
        f"{_title(node)}'s {what} spans {span} pixels, but the {side} of its input is {size} "
        "with padding"
    )
