"""From arrays as files store them to NCHW images and one label for each."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from cnn.core.arrays import Array

_BLOCK_VALUES = 1 << 20
_MAX_BYTES_IN_MEMORY = 1 << 30


def flat_shape(values: int) -> tuple[int, int, int] | None:
    """The square grey or colour image that has this many values, if there is one."""
    for channels in (1, 3):
        side = math.isqrt(values // channels)
        if side > 1 and channels * side * side == values:
            return channels, side, side
    return None


def as_images(array: Array) -> Array:
    """NCHW images from NHW, NHWC, NCHW or flat rows: `uint8` if they are pixels, else floats."""
    if array.dtype.kind not in "buif":
        raise ValueError(f"images must be numbers, but these have type {array.dtype}")
    if not array.size:
        raise ValueError(f"there are no images: the array's shape is {array.shape}")
    if array.ndim == 2 and (shape := flat_shape(array.shape[1])):
        return unflatten(_as_pixels(array), shape)
    if array.ndim == 3:
        return _as_pixels(array)[:, None]
    if array.ndim == 4:
        channels_last = array.shape[3] <= 4 and array.shape[1] > array.shape[3]
        return _as_pixels(array).transpose((0, 3, 1, 2) if channels_last else (0, 1, 2, 3))
    raise ValueError(
        f"an array of shape {array.shape} does not hold images: expected (N, H, W), "
        "(N, H, W, C), (N, C, H, W), or a square image in each row"
    )


def unflatten(rows: Array, shape: tuple[int, ...]) -> Array:
    """Images of `shape` from flat rows, whose colours may be stored by plane or by pixel."""
    channels, height, width = shape
    by_plane = rows.reshape(-1, channels, height, width)
    if channels == 1:
        return by_plane
    by_pixel = rows.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    # Real images are much smoother when they are read the right way.
    return by_pixel if _roughness(by_pixel) < 0.9 * _roughness(by_plane) else by_plane


def _roughness(images: Array) -> float:
    sample = images[:256].astype(np.float64)
    return sum(float(np.abs(np.diff(sample, axis=axis)).sum()) for axis in (2, 3))


def _as_pixels(array: Array) -> Array:
    """Whole numbers up to 255 are pixels, in any type. Among only zeros and ones, 1 is white."""
    if array.dtype == np.uint8 and not _is_binary(array):
        return array
    low, high, whole = math.inf, -math.inf, True
    for rows in _blocks(array):
        block = array[rows]
        if not (usable := np.abs(block) <= np.finfo(np.float32).max).all():
            place = tuple(np.argwhere(~usable)[0])
            raise ValueError(
                f"image {rows.start + place[0]} holds {block[place]}: mend it or leave it out"
            )
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        whole = whole and (block.dtype.kind != "f" or bool((block == np.rint(block)).all()))
    pixels = whole and low >= 0 and 1 < high <= 255
    if not pixels and array.dtype in (np.float32, np.float64):
        return array
    result = allocate(array.shape, np.uint8 if pixels else np.float32)
    for rows in _blocks(array):
        result[rows] = array[rows]
    return result


def _is_binary(pixels: Array) -> bool:
    return all(pixels[rows].max() <= 1 for rows in _blocks(pixels)) and bool(pixels.any())


def _blocks(array: Array) -> Iterator[slice]:
    step = max(1, _BLOCK_VALUES // array[0].size)
    return (slice(start, start + step) for start in range(0, len(array), step))


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An empty array. A large one lives in a nameless temporary file, to keep memory bounded."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= _MAX_BYTES_IN_MEMORY:
        return np.empty(shape, dtype)
    import tempfile

    with tempfile.TemporaryFile() as file:
        # Written out now, a full disk is an OSError. Through the map it would be a crash.
        row = np.zeros(shape[1:], dtype).tobytes()
        file.writelines(row for _ in range(shape[0]))
        file.flush()
        return np.memmap(file, dtype, "r+", shape=shape)


def as_labels(array: Array) -> Array:
    """One whole number or name for each image, from a vector, a column or one-hot rows."""
    array = np.asarray(array)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.size and _is_one_hot(array):
        array = array.argmax(axis=1)
    if array.ndim != 1:
        raise ValueError(
            f"an array of shape {array.shape} does not hold labels: expected one for each image"
        )
    if array.dtype.kind in "US":
        return array.astype(str)
    with np.errstate(invalid="ignore"):
        labels = array.astype(np.int64)
    if len(wrong := np.flatnonzero(labels != array)):
        raise ValueError(
            f"label {wrong[0]} is {array[wrong[0]]}: labels must be whole numbers or names"
        )
    return labels


def _is_one_hot(array: Array) -> bool:
    ones = array == 1
    return bool((ones | (array == 0)).all() and (ones.sum(axis=1) == 1).all())
