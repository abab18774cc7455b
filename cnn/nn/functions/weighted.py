"""Convolutions, linear maps and normalisations. Their weights are `Parameter`s."""

from collections.abc import Sequence
from typing import Any

from cnn.core.arguments import choice, per_axis
from cnn.core.parameter import Parameter
from cnn.core.size import value_of
from cnn.graph.tensor import Tensor
from cnn.graph.trace import TraceError

__all__ = [
    "batch_norm", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "group_norm",
    "instance_norm", "layer_norm", "linear",
]  # fmt: skip


def _parameters(**given: Any) -> dict[str, Parameter]:
    found = {}
    for name, value in given.items():
        if value is not None and not isinstance(value, Parameter):
            if (node := Tensor.of(value).node).op != "weight":
                raise TraceError(
                    f"{name} must be a cnn.Parameter or an array, not a computed tensor"
                )
            value = node.weights["value"]
        if value is not None:
            if (value.dtype.kind == "f") == (name == "num_batches_tracked"):
                raise TypeError(f"{name} cannot have dtype {value.dtype}")
            found[name] = value
    return found


def _convolve(op: str, input: Tensor, weight: Any, bias: Any, groups: int, **sizes: Any) -> Tensor:
    weights = _parameters(weight=weight, bias=bias)
    axes, padding = weights["weight"].ndim - 2, sizes.pop("padding")
    if isinstance(padding, str) and choice("padding", padding, "same", "valid") == "valid":
        padding = 0
    if not isinstance(padding, str):
        sides = per_axis("padding", padding, axes)
        padding = [per_axis("padding", side, 2) for side in sides]
    arguments = {name: per_axis(name, value, axes) for name, value in sizes.items()}
    return Tensor.of(input).emit_with(weights, op, padding=padding, groups=groups, **arguments)


def conv2d(
    input: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`padding` may also give each axis a pair: ((top, bottom), (left, right))."""
    sizes = {"stride": stride, "padding": padding, "dilation": dilation}
    return _convolve("conv", input, weight, bias, groups, **sizes)


def conv_transpose2d(
    input: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    sizes = {"stride": stride, "padding": padding, "dilation": dilation}
    return _convolve(
        "conv_transpose", input, weight, bias, groups, output_padding=output_padding, **sizes
    )


conv1d, conv_transpose1d = conv2d, conv_transpose2d  # the weight says which


def linear(input: Tensor, weight: Any, bias: Any = None) -> Tensor:
    x = Tensor.of(input)
    return x.emit_with(_parameters(weight=weight, bias=bias), "linear", axis=x.axis(-1, "linear"))


def batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Any = None,
) -> Tensor:
    weights = _parameters(
        weight=weight,
        bias=bias,
        running_mean=running_mean,
        running_var=running_var,
        num_batches_tracked=num_batches_tracked,
    )
    return Tensor.of(input).emit_with(
        weights, "batch_norm", eps=eps, momentum=momentum, from_batch=training
    )


def group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    weights = _parameters(weight=weight, bias=bias)
    return Tensor.of(input).emit_with(weights, "group_norm", groups=num_groups, eps=eps)


def instance_norm(
    input: Tensor,
    running_mean: None = None,
    running_var: None = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if running_mean is not None or running_var is not None or not use_input_stats:
        raise ValueError("instance norm with running statistics is not supported")
    return group_norm(input, input.shape[1], weight, bias, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[Any],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    x, count = Tensor.of(input), len(normalized_shape)
    axis = x.axis(-count, "layer norm")
    if x.node.shape[axis:] != value_of(tuple(normalized_shape)):
        raise ValueError(f"layer norm over {tuple(normalized_shape)} cannot take {x!r}")
    if count == 1:
        return x.emit_with(_parameters(weight=weight, bias=bias), "layer_norm", axis=axis, eps=eps)
    if axis == 0 and x.batched:
        y = x.emit("group_norm", groups=1, eps=eps)
    else:
        y = x.flatten(-count).emit("layer_norm", axis=axis, eps=eps).reshape(x.shape)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias
