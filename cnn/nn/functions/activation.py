"""Activations, softmax, distances and dropout."""

from collections.abc import Callable
from typing import Any

from cnn.core.arguments import choice, number, whole_number
from cnn.graph import trace
from cnn.graph.tensor import Tensor

__all__ = [
    "cosine_similarity", "dropout", "dropout1d", "dropout2d", "elu", "gelu", "glu", "hardsigmoid",
    "hardswish", "hardtanh", "leaky_relu", "local_response_norm", "log_softmax", "logsigmoid",
    "mish", "normalize", "pairwise_distance", "prelu", "relu", "relu6", "relu_", "selu", "sigmoid",
    "silu", "softmax", "softplus", "softsign", "stochastic_depth", "tanh",
]  # fmt: skip


def _apply(op: str, input: Tensor, inplace: bool = False, **arguments: Any) -> Tensor:
    result = Tensor.of(input).emit(op, **arguments)
    return input.overwrite(result) if inplace else result


def _plain(op: str) -> Callable[..., Tensor]:
    return lambda input, inplace=False: _apply(op, input, inplace)


relu, silu, mish, sigmoid, tanh = map(_plain, ("relu", "silu", "mish", "sigmoid", "tanh"))
hardswish, hardsigmoid = _plain("hardswish"), _plain("hardsigmoid")


def relu_(input: Tensor) -> Tensor:
    return relu(input, True)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    return _apply("hardtanh", input, inplace, low=min_val, high=max_val)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _apply("leaky_relu", input, inplace, slope=negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _apply("elu", input, inplace, alpha=alpha)


def selu(input: Tensor, inplace: bool = False) -> Any:
    result = 1.0507009873554805 * elu(input, 1.6732632423543772)
    return input.overwrite(result) if inplace else result


def softsign(input: Tensor) -> Any:
    return input / (1 + input.abs())


def logsigmoid(input: Tensor) -> Any:
    return -softplus(-input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    exact = choice("approximate", approximate, "none", "tanh") == "none"
    return _apply("gelu" if exact else "gelu_tanh", input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    number("threshold", threshold, 20)  # beyond 20, float32 cannot tell softplus(x) from x
    return _apply("softplus", input) if beta == 1 else softplus(input * beta) / beta


def glu(input: Tensor, dim: int = -1) -> Tensor:
    values, gate = input.split([input.size(dim) // 2] * 2, dim)
    return Tensor.combine("mul", values, gate.sigmoid())


def prelu(input: Tensor, weight: Any) -> Tensor:
    slopes = Tensor.of(weight).reshape(-1, *(1,) * (input.ndim - 2))
    return Tensor.combine("prelu", input, slopes)


def _softmax_dim(input: Tensor, dim: int | None) -> int:
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim  # PyTorch's old default


def softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return Tensor.of(input).softmax(_softmax_dim(input, dim))


def log_softmax(input: Tensor, dim: int | None = None) -> Tensor:
    return Tensor.of(input).log_softmax(_softmax_dim(input, dim))


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    return Tensor.combine("div", input, input.norm(p, dim, True).clamp(eps))


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Any:
    return over_neighbours(input, size, size // 2, alpha, beta, k)


def over_neighbours(x: Tensor, size: int, before: int, alpha: float, beta: float, k: float) -> Any:
    """AlexNet's norm: each value over a power of the squares in the `size` channels around it."""
    around = (before, whole_number("size", size, 1, 64) - 1 - before), *[(0, 0)] * (x.ndim - 2)
    squares = x.square().emit("pad", padding=around, mode="constant", value=0.0)
    total = sum(squares[:, start : start - size + 1 or None] for start in range(size))
    return x / (k + alpha / size * total) ** beta


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    return Tensor.combine("mul", normalize(x1, 2, dim, eps), normalize(x2, 2, dim, eps)).sum(dim)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return Tensor.combine("add", x1 - x2, eps).norm(p, -1, keepdim)


def _drop(per: str, input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    if not (number("p", p, 0, 1) and training):
        return input
    owners = (call.layer._parameters for call in reversed(trace.active().scopes))
    stream = next(own["_stream"] for own in owners if "_stream" in own)
    result = Tensor.of(input).emit_with({"stream": stream}, "dropout", p=p, per=per)
    return input.overwrite(result) if inplace else result


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop("value", input, p, training, inplace)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return _drop("channel", input, p, training, inplace)


dropout1d = dropout2d


def stochastic_depth(input: Tensor, p: float, mode: str = "row", training: bool = True) -> Tensor:
    """Drops whole samples, as torchvision's function of this name and timm's `drop_path` do."""
    choice("mode", mode, "row")
    return _drop("sample", input, p, training, False)
