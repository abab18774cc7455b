"""What counts as an input array, and memory that the kernels can use."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]

CACHE_LINE = 64
FLOAT32 = np.dtype(np.float32)


def check_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Refuses what no machine could hold, for which NumPy would raise a ValueError."""
    if math.prod(shape) >= 2**46:
        raise MemoryError(f"cannot hold an array of shape {shape}")
    return shape


def allocate(shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = True) -> Array:
    """An array that starts on a cache line, and may be read a vector past its end."""
    size = math.prod(check_size(shape)) * np.dtype(dtype).itemsize
    memory = (np.zeros if zeroed else np.empty)(size + 2 * CACHE_LINE, np.uint8)
    start = -memory.__array_interface__["data"][0] % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def as_batch(values: ArrayLike, name: str = "x") -> Array:
    """Checks that `values` is a batch of floats or pixels, without converting it."""
    array = np.asarray(values)
    if array.dtype.kind != "f" and array.dtype != np.uint8:
        raise TypeError(
            f"{name} has dtype {array.dtype}, but must hold floats or uint8 pixels: use "
            f"{name}.astype(np.float32), or {name}.astype(np.uint8) for pixels from 0 to 255"
        )
    if array.ndim == 0:
        raise ValueError(f"{name} is a single number, but must be a batch")
    if 0 in array.shape[1:]:
        raise ValueError(f"{name} has shape {array.shape}: its samples are empty")
    return array


def as_batches(inputs: Sequence[ArrayLike]) -> list[Array]:
    """The same for a model's inputs, which must have equally many samples."""
    batches = [as_batch(x) for x in inputs]
    if len({len(x) for x in batches}) != 1:
        counts = " and ".join(str(len(x)) for x in batches) or "no"
        raise ValueError(f"the inputs have {counts} samples, but must have equally many")
    return batches


def as_port(array: Array, dtype: np.dtype[Any]) -> Array:
    """A batch as a program reads it: at most four axes, of pixels or aligned `dtype`."""
    if array.dtype != np.uint8 and (array.dtype != dtype or not array.flags.aligned):
        with np.errstate(over="ignore"):
            array = array.astype(dtype)
    return array.reshape(*array.shape[:3], -1) if array.ndim > 4 else array


def fill(target: Array, result: Array, what: str) -> None:
    """Copies the result of a user's NumPy code in, without broadcasting."""
    if result is None or np.shape(result) != target.shape:
        found = "is None" if result is None else f"has shape {np.shape(result)}"
        raise ValueError(f"{what} {found}, but must have shape {target.shape}")
    target[...] = result
