"""A number that a traced `forward` worked out from the sizes of its tensors.

It acts as its value and remembers its formula, so that a saved model can work it out again for
another image size. Where Python takes the bare value, as `if`, `range` and `int` do, the number
becomes a guard: the trace holds only for inputs that give the same value.
"""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

FORMULAS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "abs")
    },
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "pow": math.pow,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "float32": lambda value: float(np.float32(value)),
}

guards: ContextVar["list[Size] | None"] = ContextVar("guards", default=None)


def _formula(op: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Size", *others: Any) -> Any:
        others = tuple(o.item() if getattr(o, "shape", None) == () else o for o in others)
        if not all(isinstance(other, Size | int | float) for other in others):
            return NotImplemented
        return Size.of(op, *((*others, self) if reflected else (self, *others)))

    return method


def _comparison(op: str) -> Callable[..., Any]:
    formula = _formula(op)

    def method(self: "Size", other: Any) -> Any:
        result = formula(self, other)
        return result if result is NotImplemented else result.fixed()

    return method


class Size:
    """`op` is a key of FORMULAS or, for the size of one axis, "size" of (node, axis)."""

    __slots__ = ("op", "operands", "value")

    def __init__(self, op: str, operands: tuple[Any, ...], value: Any = None) -> None:
        self.op, self.operands = op, operands
        self.value: Any = operands[0].shape[operands[1]] if op == "size" else value

    @staticmethod
    def of(op: str, *operands: Any) -> "Size":
        return Size(op, operands, FORMULAS[op](*map(value_of, operands)))

    def fixed(self) -> Any:
        """The bare value, on which the trace now depends."""
        if (noted := guards.get()) is not None:
            noted.append(self)
        return self.value

    __add__, __radd__ = _formula("add"), _formula("add", reflected=True)
    __sub__, __rsub__ = _formula("sub"), _formula("sub", reflected=True)
    __mul__, __rmul__ = _formula("mul"), _formula("mul", reflected=True)
    __truediv__, __rtruediv__ = _formula("truediv"), _formula("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _formula("floordiv"), _formula("floordiv", reflected=True)
    __mod__, __rmod__ = _formula("mod"), _formula("mod", reflected=True)
    __neg__, __abs__, __round__ = _formula("neg"), _formula("abs"), _formula("round")
    __floor__, __ceil__ = _formula("floor"), _formula("ceil")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))

    def __eq__(self, other: object) -> Any:
        return _comparison("eq")(self, other)

    def __pow__(self, exponent: Any) -> "Size":
        power = Size.of("pow", self, exponent)
        whole = isinstance(self.value, int) and isinstance(exponent, int) and exponent >= 0
        return Size.of("round", power) if whole else power

    def __divmod__(self, other: Any) -> tuple["Size", "Size"]:
        return self // other, self % other

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def sqrt(self) -> "Size":
        """What `np.sqrt` calls."""
        return self**0.5

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201 - there is no __ne__ but through __eq__

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


def value_of(value: Any) -> Any:
    """`value` with plain numbers for its Sizes, in tuples too. It leaves no guard."""
    if isinstance(value, tuple):
        return tuple(map(value_of, value))
    return value.value if isinstance(value, Size) else value


def holds_size(value: Any) -> bool:
    return any(map(holds_size, value)) if isinstance(value, tuple) else isinstance(value, Size)
