"""Arithmetic on traced tensors, with PyTorch's names and its rules of broadcasting."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from cnn.core.parameter import Parameter
from cnn.core.size import Size
from cnn.graph import trace
from cnn.graph.symbol import BATCH, MIXES, Symbol, numpy_names
from cnn.graph.trace import TraceError

Dims = int | tuple[int, ...] | list[int] | None
Number = int | float | Size | np.number
Operand = Symbol | Parameter | np.ndarray | float  # what `max` does not take for an axis
UFUNCS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}


def _unary(op: str) -> Callable[..., Any]:
    return lambda input: input.emit(op)


def _binary(op: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(input: Any, other: Any) -> Any:
        kind = type(input if isinstance(input, Arithmetic) else other)
        return kind.combine(op, *((other, input) if reflected else (input, other)))

    return method


def _in_place(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, *others, **named: input.overwrite(method(input, *others, **named))


class _NoIndices:
    def __getattr__(self, name: str) -> Any:
        raise TraceError("the places of the largest values are not kept: use the values alone")


class Extremes(NamedTuple):
    values: Any
    indices: _NoIndices = _NoIndices()


class Arithmetic(Symbol):
    @classmethod
    def of(cls, value: Any) -> Self:
        """`value`, which may also be a Parameter or an array, as a tensor."""
        if isinstance(value, cls):
            return value
        if value is BATCH or isinstance(value, _NoIndices):
            value._refuse()
        if not isinstance(value, Parameter):
            if (array := np.asarray(value)).dtype.kind not in "fiub":
                raise TypeError(f"expected a tensor, not {value!r}")
            value = Parameter.buffer(array.astype(np.float32))
        return cls(trace.active().emit("weight", (), {"value": value}, {}), batched=False)

    @classmethod
    def constant(cls, value: Number, rank: int) -> Self:
        return cls(trace.active().emit("constant", (), {}, {"value": value, "rank": rank}), False)

    @classmethod
    def combine(cls, op: str, a: Any, b: Any) -> Self:
        """A binary operator. Either side may also be a number, a Parameter or an array."""
        sides = [x if isinstance(x, Number) else cls.of(x) for x in (a, b)]
        tensors = [x for x in sides if isinstance(x, cls)]
        ndim, batched = max(x.ndim for x in tensors), any(x.batched for x in tensors)
        first, second = (cls._aligned(x, ndim, batched) for x in sides)
        return first.emit(op, second)

    @classmethod
    def _aligned(cls, x: Any, ndim: int, batched: bool) -> Self:
        """`x` with as many axes in its node as the result has."""
        rank = ndim - batched
        if not isinstance(x, cls):
            return cls.constant(x, rank)
        if x.ndim < ndim if x.batched else x.ndim > rank and x.node.shape[0] > 1:
            raise TraceError(
                f"broadcasting {x!r} against {ndim} axes {MIXES}: add the missing axes with "
                "keepdim=True or view"
            )
        if x.batched or x.ndim == rank:
            return x
        return x.emit("reshape", shape=((1,) * rank + x.shape)[x.ndim :])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy calls this for `array * tensor`."""
        if ufunc.__name__ not in UFUNCS or method != "__call__" or options:
            self._no_numpy()
        return self.combine(UFUNCS[ufunc.__name__], *inputs)

    add = __add__ = _binary("add")
    sub = __sub__ = _binary("sub")
    mul = __mul__ = _binary("mul")
    div = __truediv__ = _binary("div")
    __radd__, __rsub__ = _binary("add", reflected=True), _binary("sub", reflected=True)
    __rmul__, __rtruediv__ = _binary("mul", reflected=True), _binary("div", reflected=True)
    maximum, minimum = _binary("maximum"), _binary("minimum")
    neg = __neg__ = _unary("neg")
    abs = __abs__ = _unary("abs")
    sqrt, rsqrt, exp, log = map(_unary, ("sqrt", "rsqrt", "exp", "log"))
    relu, sigmoid, tanh = map(_unary, ("relu", "sigmoid", "tanh"))

    def square(self) -> Self:
        return self.emit("mul", self)

    def reciprocal(self) -> Self:
        return self.combine("div", 1, self)

    def __rpow__(self, base: Any) -> Self:
        return self.combine("mul", self, math.log(base)).emit("exp")

    def pow(self, exponent: Any) -> Self:
        if not isinstance(exponent, Number):  # as in generalised mean pooling, where x > 0
            return self.combine("mul", self.emit("log"), exponent).emit("exp")
        return self.square() if exponent == 2 else self.emit("pow", exponent=exponent)

    def clamp(self, min: Any = None, max: Any = None) -> Self:
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        if isinstance(low, Symbol) or isinstance(high, Symbol):
            return self.combine("minimum", self.combine("maximum", self, low), high)
        return self.emit("clamp", low=low, high=high)

    def clamp_max(self, max: Any) -> Self:
        return self.clamp(None, max)

    def clamp_min(self, min: Any) -> Self:
        return self.clamp(min)

    __pow__, clip = pow, clamp
    add_ = __iadd__ = _in_place(add)
    sub_ = __isub__ = _in_place(sub)
    mul_ = __imul__ = _in_place(mul)
    div_ = __itruediv__ = _in_place(div)
    pow_ = __ipow__ = _in_place(pow)
    relu_, sigmoid_, tanh_, clamp_ = map(_in_place, (relu, sigmoid, tanh, clamp))

    @numpy_names
    def softmax(self, dim: int) -> Self:
        return self.emit("softmax", axis=self.axis(dim, "softmax"))

    @numpy_names
    def log_softmax(self, dim: int) -> Self:
        return self.emit("log_softmax", axis=self.axis(dim, "log_softmax"))

    # Reductions

    def _axes(self, dim: Dims, what: str) -> tuple[int, ...]:
        if dim is None and self.batched:
            raise TraceError(f"{what} without a dim {MIXES}")
        dims = range(self.ndim) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
        return tuple(sorted(self.axis(one, what) for one in dims))

    def _reduce(self, op: str, dim: Dims, keepdim: bool) -> Self:
        result = self.emit(op, axes=(axes := self._axes(dim, op)))
        if keepdim:
            return result
        sizes = self.shape[self.batched :]
        return result.emit("reshape", shape=[n for i, n in enumerate(sizes) if i not in axes])

    @numpy_names
    def mean(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("mean", dim, keepdim)

    @numpy_names
    def sum(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("sum", dim, keepdim)

    @numpy_names
    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self._reduce("amax", dim, keepdim)

    @numpy_names
    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        return self.emit("neg").amax(dim, keepdim).emit("neg")

    @numpy_names
    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self.maximum(dim) if isinstance(dim, Operand) else Extremes(self.amax(dim, keepdim))

    @numpy_names
    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        return self.minimum(dim) if isinstance(dim, Operand) else Extremes(self.amin(dim, keepdim))

    @numpy_names
    def var(
        self,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Self:
        count = math.prod(self.shape[axis + self.batched] for axis in self._axes(dim, "var"))
        squares = self.combine("sub", self, self.mean(dim, True)).square().sum(dim, keepdim)
        return self.combine(
            "div", squares, count - (unbiased if correction is None else correction)
        )

    def _root(self, degree: Any) -> Self:
        """Of a sum of powers. The ReLU gives it PyTorch's gradient of 0 where the sum is 0."""
        total = self.emit("relu")
        return total.emit("sqrt") if degree == 2 else total.pow(1 / degree)

    def std(self, *arguments: Any, **named: Any) -> Self:
        return self.var(*arguments, **named)._root(2)

    @numpy_names
    def norm(self, p: Any = 2, dim: Dims = None, keepdim: bool = False) -> Self:
        if p in (2, "fro", None):
            return self.square().sum(dim, keepdim)._root(2)
        if isinstance(p, str) or p <= 0:
            raise TraceError(f"norm takes a p above 0, not {p!r}")
        if p == math.inf:
            return self.emit("abs").amax(dim, keepdim)
        return self.emit("abs").pow(p).sum(dim, keepdim)._root(p)
