"""The functions of `torch.nn.init`. Each fills a layer's weight, or a `Parameter`, in place."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnn.core.arguments import choice
from cnn.core.draws import generator
from cnn.core.filling import Fillable
from cnn.core.parameter import Reading
from cnn.graph import trace

GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
UNIT_GAINS = ("linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "sigmoid")


def _fill(tensor: Any, how: Callable[..., object], *arguments: Any) -> Any:
    if trace.current.get() is not None:
        raise trace.TraceError("forward cannot change a weight in place")
    how(tensor if isinstance(tensor, Fillable) else np.asarray(tensor).view(Reading), *arguments)
    return getattr(tensor, "source", None) or tensor


def constant_(tensor: Any, val: ArrayLike) -> Any:
    return _fill(tensor, Fillable.copy_, val)


def zeros_(tensor: Any) -> Any:
    return constant_(tensor, 0)


def ones_(tensor: Any) -> Any:
    return constant_(tensor, 1)


def uniform_(tensor: Any, a: float = 0.0, b: float = 1.0) -> Any:
    return _fill(tensor, Fillable.uniform_, a, b)


def normal_(tensor: Any, mean: float = 0.0, std: float = 1.0) -> Any:
    return _fill(tensor, Fillable.normal_, mean, std)


def trunc_normal_(
    tensor: Any, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Any:
    """Values outside `a` to `b` are drawn again."""
    if not (a + std / 10 < b and a - 2 * std < mean < b + 2 * std):
        raise ValueError(f"too few values of mean {mean} and std {std} lie from {a} to {b}")
    rng, values = generator(), np.full(tensor.shape, np.nan)
    while (outside := ~((a <= values) & (values <= b))).any():
        values[outside] = rng.normal(mean, std, np.count_nonzero(outside))
    return constant_(tensor, values)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if choice("nonlinearity", nonlinearity, "leaky_relu", *GAINS, *UNIT_GAINS) == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    return GAINS.get(nonlinearity, 1.0)


def _fan(tensor: Any, mode: str) -> int:
    """How many weights lead into a unit, or out of one."""
    if len(shape := tensor.shape) < 2:
        raise ValueError(f"a weight of shape {shape} has no {mode}: it needs two axes or more")
    axis = choice("mode", mode, "fan_in", "fan_out") == "fan_in"
    return int(shape[axis] * math.prod(shape[2:]))


def _uniform_with(tensor: Any, std: float) -> Any:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def kaiming_normal_(
    tensor: Any, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Any:
    return normal_(tensor, 0, calculate_gain(nonlinearity, a) / math.sqrt(_fan(tensor, mode)))


def kaiming_uniform_(
    tensor: Any, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Any:
    return _uniform_with(tensor, calculate_gain(nonlinearity, a) / math.sqrt(_fan(tensor, mode)))


def _xavier_std(tensor: Any) -> float:
    return math.sqrt(2 / (_fan(tensor, "fan_in") + _fan(tensor, "fan_out")))


def xavier_normal_(tensor: Any, gain: float = 1.0) -> Any:
    return normal_(tensor, 0, gain * _xavier_std(tensor))


def xavier_uniform_(tensor: Any, gain: float = 1.0) -> Any:
    return _uniform_with(tensor, gain * _xavier_std(tensor))
