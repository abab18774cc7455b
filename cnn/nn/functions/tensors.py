"""What PyTorch has at its top level: `cnn.cat(...)` for `torch.cat(...)`, and so on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.graph.tensor import Tensor, cat, stack

__all__ = [
    "abs", "add", "amax", "amin", "cat", "chunk", "clamp", "clip", "concat", "div", "exp",
    "flatten", "full", "log", "log_softmax", "max", "maximum", "mean", "min", "minimum", "mul",
    "narrow", "neg", "norm", "ones", "permute", "pow", "relu", "reshape", "rsqrt", "sigmoid",
    "softmax", "split", "sqrt", "square", "squeeze", "stack", "std", "sub", "sum", "tanh", "tensor",
    "transpose", "unbind", "unsqueeze", "var", "zeros",
]  # fmt: skip


def _method(name: str) -> Callable[..., Any]:
    def function(input: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(Tensor.of(input), name)(*arguments, **keywords)

    function.__name__ = function.__qualname__ = name
    return function


abs, neg, exp, log = map(_method, ("abs", "neg", "exp", "log"))
sqrt, rsqrt, square, pow = map(_method, ("sqrt", "rsqrt", "square", "pow"))
relu, sigmoid, tanh, clamp, clip = map(_method, ("relu", "sigmoid", "tanh", "clamp", "clip"))
add, sub, mul, div = map(_method, ("add", "sub", "mul", "div"))
max, min, maximum, minimum = map(_method, ("max", "min", "maximum", "minimum"))
mean, sum, amax, amin = map(_method, ("mean", "sum", "amax", "amin"))
var, std, norm = map(_method, ("var", "std", "norm"))
softmax, log_softmax = map(_method, ("softmax", "log_softmax"))
reshape, flatten, squeeze, unsqueeze = map(_method, ("reshape", "flatten", "squeeze", "unsqueeze"))
permute, transpose, narrow = map(_method, ("permute", "transpose", "narrow"))
chunk, split, unbind = map(_method, ("chunk", "split", "unbind"))
concat = cat


# These make arrays, for a Parameter or a buffer.


def tensor(data: Any) -> Array:
    return np.array(data, np.float32)


def full(size: Any, fill_value: float) -> Array:
    return np.full(size, fill_value, np.float32)


def zeros(*size: Any) -> Array:
    return full(size[0] if len(size) == 1 else size, 0)


def ones(*size: Any) -> Array:
    return zeros(*size) + np.float32(1)
