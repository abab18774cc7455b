"""ONNX's arithmetic on single sizes.

Python's comparison of a `Size` makes the model refuse images for which it would come out
otherwise, so these functions do without where they can.
"""

import math
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.core.size import FORMULAS, Size, holds_size, value_of
from cnn.formats.onnx.reading.batch import Samples

MAX_TERMS = 2000  # in the formula of one size, which a file could double with each node


def check_length(size: Any) -> None:
    terms = [getattr(size, "factor", size)]
    for term in terms:
        terms += term.operands if isinstance(term, Size) else ()
        if len(terms) > MAX_TERMS:
            raise ValueError(f"the formula of a size may have {MAX_TERMS} terms at most")


def _are_whole(*sizes: Any) -> bool:
    return all(type(value) is int for value in value_of(sizes))


def compare(op: str, a: Any, b: Any) -> Any:
    return Size.of(op, a, b) if holds_size((a, b)) else FORMULAS[op](a, b)


def choose(flag: Any, a: Any, b: Any) -> Any:
    if isinstance(flag, Size) and _are_whole(a, b):
        return b + flag * (a - b)
    return a if flag else b


def extreme(sign: int, a: Any, b: Any) -> Any:
    """The larger or, for a sign of -1, the smaller."""
    return (a + b + sign * abs(a - b)) // 2 if _are_whole(a, b) else (min, max)[sign > 0](a, b)


def divide(a: Any, b: Any) -> Any:
    """Whole numbers round towards zero."""
    if not _are_whole(a, b):
        return a / b
    return a // b if min(_least(a), _least(b)) >= 0 or (a >= 0) == (b > 0) else -(-a // b)


def _least(size: Any) -> Any:
    """A bound below `size`, for every image."""
    if not isinstance(size, Size):
        return size
    if size.op in ("size", "abs"):
        return int(size.op == "size")
    a, b = _least(size.operands[0]), size.operands[-1]
    if size.op == "add":
        return a + _least(b)
    if size.op == "mul" and min(a, least := _least(b)) >= 0:
        return a * least
    if size.op in ("sub", "floordiv") and isinstance(b, int) and b > 0 and a > -math.inf:
        return FORMULAS[size.op](a, b)
    return -math.inf


def to_whole(size: Any) -> Any:
    if isinstance(size, Samples):
        return Samples(to_whole(size.factor))
    if isinstance(value_of(size), float):
        return math.floor(size) if size >= 0 else math.ceil(size)
    return size if _are_whole(size) else size * 1


def to_float32(size: Any) -> Any:
    if isinstance(size, Samples):
        return size
    return Size.of("float32", size) if isinstance(size, Size) else float(np.float32(size))


def is_float32(array: Array) -> bool:
    if array.dtype != object:
        return bool(array.dtype == np.float32)
    return any(isinstance(size, Size) and size.op == "float32" for size in array.flat)


def rounded(size: Any) -> Any:
    """A result in float32. Without the rounding, floor(10 * float32(0.7)) would be 6."""
    return to_float32(size) if isinstance(value_of(size), float) else size
