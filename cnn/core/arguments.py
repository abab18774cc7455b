"""Checks of constructor arguments, with errors that name the argument and its value."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from cnn.core.size import Size

Shape = tuple[int, ...]
Pair = tuple[int, int]
Sizes = int | Sequence[int]  # one for every axis, or one for each

LARGEST = 2**31 - 1
TASK_NAMES = ("classification", "multilabel", "regression", "segmentation")


def whole_number(name: str, value: object, low: int = 1, high: int = LARGEST) -> int:
    if type(value) is int and low <= value <= high:  # a large model asks thousands of times
        return value
    value = value.fixed() if isinstance(value, Size) else value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not low <= int(value) <= high:
        limit = f"at least {low}" if int(value) < low else f"at most {high}"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return int(value)


def optional_size(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value)


def number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    value = value.fixed() if isinstance(value, Size) else value
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    size = abs(value if isinstance(value, int) else float(value))  # an int may overflow a float
    if not (size <= 1e300 and low <= float(value) <= high):
        bounds = f" from {low} to {high}" if high < math.inf else f", at least {low}"
        raise ValueError(f"{name} must be finite{bounds if low > -math.inf else ''}, not {value}")
    return float(value)


def numbers(name: str, values: Any, low: float = -math.inf) -> tuple[float, ...]:
    """One number, or a list of them."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    listed = listed if isinstance(listed, list | tuple) else [listed]
    if not listed:
        raise ValueError(f"{name} is empty")
    return tuple(number(name, value, low) for value in listed)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: object, *options: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, not {value!r}")
    return value


def per_axis(name: str, value: Any, axes: int) -> tuple[Any, ...]:
    """A value for each of 1 or 2 axes, from one value or that many."""
    if not isinstance(value, list | tuple):
        return (value,) * axes
    if len(value) not in (1, axes):
        raise ValueError(f"{name} must be one number{' or two' * (axes == 2)}, not {value!r}")
    return tuple(value) * (axes // len(value))


def window_sizes(name: str, value: object, axes: int, low: int = 1) -> Shape:
    return tuple(whole_number(name, size, low, 2**16) for size in per_axis(name, value, axes))


def sample_shape(name: str, value: object) -> Shape:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a tuple such as (1, 28, 28), not {value!r}")
    return tuple(whole_number(f"each size in {name}", size) for size in value)


def sample_shapes(name: str, value: object) -> tuple[Shape, ...]:
    """The shape of each input, from one shape or a tuple of them."""
    several = isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple)
    shapes: Any = value if several else [value]
    return tuple(sample_shape(name, shape) for shape in shapes)
