"""From arrays as people keep them to batches with their channels first."""

import math

import numpy as np

from cnn.core.arrays import Array
from cnn.data.levels import is_whole
from cnn.data.rows import blocks, collect, spread_sample


def flat_shape(values: int) -> tuple[int, int, int] | None:
    """The square grey or colour image that has this many values, if there is one."""
    for channels in (1, 3):
        side = math.isqrt(values // channels)
        if side > 1 and channels * side * side == values:
            return channels, side, side
    return None


def arrange(array: Array, shape: tuple[int, ...] | None, interleaved: bool | None = None) -> Array:
    """A view of `array` as a batch of samples like `shape`, or of other sizes.

    It may be a lone sample, flat rows, channels-last, or lack its one channel. Without a `shape`,
    only channels-last images are rearranged. What fits no layout stays as it is.
    """
    if shape is None:
        return np.moveaxis(array, 3, 1) if _is_channels_last(array.shape[1:]) else array
    if not shape or array.shape[1:] == shape:
        return array
    if array.shape == shape:
        return array[None]
    channels, *size = shape
    if not size:
        return array
    if array.ndim in (1, 2) and array.shape[-1] == math.prod(shape):
        return unflatten(array, shape, interleaved)
    if array.shape[-len(shape) :] == (*size, channels) and array.ndim <= len(shape) + 1:
        return np.moveaxis(array.reshape(-1, *size, channels), -1, 1)
    if channels == 1 and array.shape[-len(size) :] == tuple(size) and array.ndim <= len(shape):
        return array.reshape(-1, *shape)
    if array.ndim == len(shape) == 3 and _is_channels_last(array.shape):
        return np.moveaxis(array, 2, 0)[None]
    if array.ndim == len(shape):
        return array[:, None] if channels == 1 else array[None] if len(array) == channels else array
    return array if array.shape[1:2] == (channels,) else arrange(array, None)


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] != 3 and shape[2] <= 4 and shape[2] < min(shape[:2])


def unflatten(rows: Array, shape: tuple[int, ...], interleaved: bool | None = None) -> Array:
    """Samples of `shape` from flat rows, whose colours are stored by plane or are `interleaved`."""
    rows = rows.reshape(-1, math.prod(shape))
    if is_interleaved(rows, shape) if interleaved is None else interleaved:
        return np.moveaxis(rows.reshape(-1, *shape[1:], shape[0]), -1, 1)
    return rows.reshape(-1, *shape)


def is_interleaved(rows: Array, shape: tuple[int, ...]) -> bool:
    """Whether flat rows hold each pixel's colours together: read rightly, images are smooth."""
    if len(shape) != 3 or shape[0] == 1 or not len(rows):
        return False
    sample = spread_sample(rows).astype(np.float64)
    by_pixel, by_plane = (
        sum(np.abs(np.diff(unflatten(sample, shape, way), axis=axis)).sum() for axis in (2, 3))
        for way in (True, False)
    )
    return bool(by_pixel < 0.9 * by_plane)


def as_images(array: Array, interleaved: bool | None = None) -> Array:
    """NCHW images from NHW, NHWC, NCHW or flat rows: `uint8` if they are pixels, else floats."""
    if array.ndim == 2 and (shape := flat_shape(array.shape[1])):
        return unflatten(_as_numbers(array, pixels=True), shape, interleaved)
    array = _as_numbers(array, pixels=True)
    if array.ndim in (3, 4):
        return array[:, None] if array.ndim == 3 else arrange(array, None)
    raise ValueError(
        f"an array of shape {array.shape} does not hold images: expected (N, H, W), (N, H, W, C), "
        "(N, C, H, W), or a square image in each row; for signals, give --preset signals"
    )


def as_signals(array: Array) -> Array:
    """(N, channels, length) floats, from those, (N, length, channels) or rows."""
    array = _as_numbers(array, pixels=False)
    if array.ndim == 2:
        return array[:, None]
    if array.ndim != 3:
        raise ValueError(
            f"an array of shape {array.shape} does not hold signals: expected (N, length) or "
            "(N, channels, length)"
        )
    return array.swapaxes(1, 2) if array.shape[2] <= min(16, array.shape[1] // 4) else array


def _as_numbers(array: Array, *, pixels: bool) -> Array:
    """Whole numbers up to 255 are `pixels`, in any type. Among only zeros and ones, 1 is white."""
    if array.dtype.kind not in "buif":
        raise ValueError(f"images must be numbers, but these have type {array.dtype}")
    if not array.size or not array.ndim:
        raise ValueError(f"there are no images: the array's shape is {array.shape}")
    if pixels and array.dtype == np.uint8 and any(block.max() > 1 for block in blocks(array)):
        return array
    low, high, done = math.inf, -math.inf, 0
    for block in blocks(array):
        if not (usable := np.abs(block) <= np.finfo(np.float32).max).all():
            place = tuple(np.argwhere(~usable)[0])
            raise ValueError(
                f"image {done + place[0]} holds {block[place]}: mend it or leave it out"
            )
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        pixels, done = pixels and is_whole(block), done + len(block)
    if pixels and low >= 0 and 1 < high <= 255:
        return collect(blocks(array), array.shape, np.uint8)
    if array.dtype in (np.float32, np.float64):
        return array
    return collect(blocks(array), array.shape, np.float32)
