"""`cnn.zeros` and its relatives, which make the arrays for a Parameter, a buffer or a constant."""

from typing import Any

import numpy as np

from cnn.core.draws import generator
from cnn.core.size import Size
from cnn.graph import trace
from cnn.graph.arithmetic import Extremes
from cnn.graph.symbol import BATCH, check_place
from cnn.graph.tensor import Tensor, listed

__all__ = [
    "arange", "empty", "float32", "full", "linspace", "ones", "ones_like", "rand", "randn",
    "randn_like", "tensor", "zeros", "zeros_like",
]  # fmt: skip

Integer = int | np.integer | Size
float32 = Tensor.dtype


def _reduction(name: str) -> Any:
    def method(self: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        numpys = getattr(np.asarray(self), name)
        if "out" in options:  # called by NumPy's function of that name
            return numpys(**options)
        spread = {"ddof": options.pop("unbiased", 1)} if name in ("std", "var") else {}
        axes = options.pop("axis", tuple(dim) if isinstance(dim, list) else dim)
        result = tensor(numpys(axes, **{"keepdims": keepdim, **spread, **options}))
        return Extremes(result) if name in ("max", "min") and dim is not None else result

    return method


class Values(np.ndarray[Any, Any]):
    """A NumPy array with PyTorch's methods, which prevail where the two differ."""

    sum, mean, max, min, std, var = map(_reduction, ("sum", "mean", "max", "min", "std", "var"))

    def transpose(self, *axes: Any) -> Any:
        return self.swapaxes(*axes) if len(axes) == 2 else super().transpose(*axes)

    def permute(self, *dims: Any) -> Any:
        return super().transpose(listed(dims))

    def expand(self, *sizes: Any) -> Any:
        if (sizes := listed(sizes))[0] is BATCH:
            return Tensor.of(self).expand(sizes)
        return tensor(self * np.ones([1 if size == -1 else size for size in sizes]))

    def view(self, *shape: Any, **options: Any) -> Any:
        sizes = bool(shape) and all(isinstance(size, Integer) for size in listed(shape))
        return self.reshape(*shape) if sizes else super().view(*shape, **options)

    def unsqueeze(self, dim: int) -> Any:
        return np.expand_dims(self, dim)

    def repeat(self, *sizes: Any, **options: Any) -> Any:
        if options:  # np.repeat passes its axis by name
            return super().repeat(*sizes, **options)
        if (sizes := listed(sizes))[0] is BATCH:
            return Tensor.of(self).repeat(sizes)
        return np.tile(np.asarray(self), sizes).view(Values)

    def to(self, *places: Any, **named: Any) -> Any:
        check_place(*places, *named.values())
        return self

    def float(self) -> Any:
        return self


def tensor(data: Any, *, dtype: str = float32, device: str = Tensor.device) -> Any:
    check_place(dtype, device)
    return np.array(data, np.float32).view(Values)


def full(size: Any, fill_value: float, **options: Any) -> Any:
    """With `x.size(0)` as its first size, it is a batch."""
    if len(size) and size[0] is BATCH:
        return Tensor.constant(tensor(fill_value, **options).item(), len(size) - 1).expand(size)
    return tensor(np.full(size, fill_value), **options)


def zeros(*size: Any, **options: Any) -> Any:
    return full(listed(size), 0, **options)


def ones(*size: Any, **options: Any) -> Any:
    return full(listed(size), 1, **options)


empty = zeros


def zeros_like(input: Any) -> Any:
    return zeros(input.shape)


def ones_like(input: Any) -> Any:
    return ones(input.shape)


def arange(*bounds: Any, **options: Any) -> Any:
    return tensor(np.arange(*map(float, bounds)), **options)


def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    return tensor(np.linspace(float(start), float(end), steps), **options)


def _generator() -> "np.random.Generator":
    if trace.current.get() is not None:
        raise trace.TraceError(
            "forward is traced once, so random numbers drawn in it would never change: pass "
            "noise in as an input"
        )
    return generator()


def rand(*size: Any, **options: Any) -> Any:
    return tensor(_generator().random(listed(size), np.float32), **options)


def randn(*size: Any, **options: Any) -> Any:
    return tensor(_generator().standard_normal(listed(size), np.float32), **options)


def randn_like(input: Any) -> Any:
    return randn(input.shape)
