"""Which of our functions stands for each of PyTorch's. Most have the same name and arguments."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from cnn.core.parameter import Parameter
from cnn.graph.tensor import Tensor
from cnn.graph.trace import TraceError
from cnn.nn.functions import activation, creation, resizing, tensors, weighted, windows

counted: ContextVar[Parameter | None] = ContextVar("counted", default=None)


def _bernoulli(x: Tensor, p: float = 0.5) -> Tensor:
    """As in hand-written stochastic depth, which fills a tensor of shape (N, 1, 1, 1)."""
    return x.overwrite(activation.dropout(creation.ones_like(x), 1 - p) * p)


def _matmul(input: Tensor, other: Any) -> Any:
    """Of each sample's matrix with a vector, as in attention pooling."""
    other = Tensor.of(other)
    if min(input.ndim, other.ndim) < 3 or (other.shape[-1] != 1 and input.shape[-2] != 1):
        raise TraceError("a product of matrices is not supported, other than through a Linear")
    return (input.unsqueeze(-1) * other.unsqueeze(-3)).sum(-2)


def _vector_norm(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.norm(ord, dim, keepdim)


def _linalg_norm(x: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Tensor:
    if ord not in (None, "fro") and not isinstance(dim, int):
        raise TraceError(f"the matrix norm of order {ord!r} is not supported")
    return x.norm(ord, dim, keepdim)


def _add(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return Tensor.combine("add", input, other if alpha == 1 else other * alpha)


def _add_in_place(x: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
    """A batch norm's code counts the batch just before it normalises. Ours does both at once."""
    count = x.node.weights["value"] if x.node.op == "weight" else None
    if (
        count is not None
        and count.dtype.kind == "i"
        and other == alpha == 1
        and counted.get() is None
    ):
        counted.set(count)
        return x
    return x.overwrite(_add(x, other, alpha=alpha))


def take_count() -> Parameter | None:
    """The counter that the running module has added to, if no batch norm has taken it yet."""
    count = counted.get()
    counted.set(None)
    return count


def _batch_norm(input: Tensor, running_mean: Any, *arguments: Any, **keywords: Any) -> Tensor:
    if not input.batched:
        raise TraceError("weight standardisation is not supported")
    if running_mean is None:
        raise TraceError("batch norm without running statistics is not supported")
    count = take_count()
    return weighted.batch_norm(
        input, running_mean, *arguments, **keywords, num_batches_tracked=count
    )


# Each is a function of `torch`, a method of its tensors, or both.
COMPOSED: dict[str, Callable[..., Any]] = {
    "add": _add,
    "add_": _add_in_place,
    "__iadd__": _add_in_place,
    "addcmul": lambda input, first, second, value=1: _add(input, first * second, alpha=value),
    "bernoulli_": _bernoulli,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "bmm": _matmul,
    "multiply": Tensor.mul,
    "new_empty": lambda input, *size: input.new_zeros(*size).clone(),
    "ones_like": creation.ones_like,
    "swapaxes": Tensor.transpose,
    "type": Tensor.to,
    "var_mean": lambda input, dim, unbiased=True, keepdim=False, **named: (
        input.var(dim, unbiased, keepdim, **named),
        input.mean(dim, keepdim),
    ),
    "zeros_like": creation.zeros_like,
}
_PLUMBING = {
    *dir(object),
    "__array_ufunc__",
    "__array_function__",
    "__torch_function__",
    "__getattr__",
}
_COMPARISONS = {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}
_SHARED = {
    name: getattr(Tensor, name)
    for name in {*dir(Tensor)} - _PLUMBING | _COMPARISONS
    if callable(getattr(Tensor, name)) and (name.startswith("__") or not name.startswith("_"))
} | COMPOSED

METHODS = {name: function for name, function in _SHARED.items() if hasattr(torch.Tensor, name)}

_FUNCTIONAL: dict[str, Any] = {
    name: getattr(module, name)
    for module in (activation, resizing, weighted, windows)
    for name in module.__all__
} | {"batch_norm": _batch_norm}


def _from_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """In `constant + x`, PyTorch calls the method of the constant, which has become an array."""
    return lambda input, *rest, **named: function(Tensor.of(input), *rest, **named)


# By the functions themselves, since `torch.batch_norm` and its like differ from their namesakes.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    getattr(space, name): function
    for space, functions in (
        (torch.Tensor, {name: _from_arrays(method) for name, method in METHODS.items()}),
        (torch, {name: _from_arrays(method) for name, method in _SHARED.items()}),
        (torch, {name: getattr(tensors, name) for name in tensors.__all__ if name != "add"}),
        (torch, {"zeros": creation.zeros, "ones": creation.ones}),  # of the batch's size
        (torch.linalg, {"norm": _linalg_norm, "vector_norm": _vector_norm}),
        (torch.nn.functional, _FUNCTIONAL),
    )
    for name, function in functions.items()
    if callable(getattr(space, name, None))
}
