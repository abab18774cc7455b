"""What PyTorch has at its top level: `cnn.cat(...)` for `torch.cat(...)`, and so on."""

from collections.abc import Callable
from typing import Any

from cnn.graph.tensor import Tensor, cat, stack

__all__ = [
    "abs", "add", "amax", "amin", "cat", "chunk", "clamp", "clip", "concat", "concatenate", "div",
    "exp", "flatten", "log", "log_softmax", "max", "maximum", "mean", "min", "minimum", "mul",
    "narrow", "neg", "norm", "permute", "pow", "reciprocal", "relu", "reshape", "rsqrt", "sigmoid",
    "softmax", "split", "sqrt", "square", "squeeze", "stack", "std", "sub", "sum", "tanh",
    "transpose", "unbind", "unsqueeze", "var",
]  # fmt: skip


def _method(name: str) -> Callable[..., Any]:
    def function(input: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(Tensor.of(input), name)(*arguments, **keywords)

    function.__name__ = function.__qualname__ = name
    return function


abs, neg, exp, log, reciprocal = map(_method, ("abs", "neg", "exp", "log", "reciprocal"))
sqrt, rsqrt, square, pow = map(_method, ("sqrt", "rsqrt", "square", "pow"))
relu, sigmoid, tanh, clamp, clip = map(_method, ("relu", "sigmoid", "tanh", "clamp", "clip"))
add, sub, mul, div = map(_method, ("add", "sub", "mul", "div"))
max, min, maximum, minimum = map(_method, ("max", "min", "maximum", "minimum"))
mean, sum, amax, amin = map(_method, ("mean", "sum", "amax", "amin"))
var, std, norm = map(_method, ("var", "std", "norm"))
softmax, log_softmax = map(_method, ("softmax", "log_softmax"))
reshape, flatten, squeeze, unsqueeze = map(_method, ("reshape", "flatten", "squeeze", "unsqueeze"))
permute, transpose, narrow = map(_method, ("permute", "transpose", "narrow"))
chunk, unbind = map(_method, ("chunk", "unbind"))
concat = concatenate = cat


def split(tensor: Any, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    return Tensor.of(tensor).split(split_size_or_sections, dim)
