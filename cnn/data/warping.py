"""Resampling a batch of NCHW images, each by its own affine map.

`maps` has shape (N, 2, 3). It takes an output pixel's (row, column, 1) to the place in the input
that it is read from. Both are measured from their image's centre.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cnn.core.arrays import Array

Size = tuple[int, ...]


def warp(images: Array, maps: Array, size: Size, *, mirror: bool, nearest: bool = False) -> Array:
    """Any maps. Beyond the edge lie zeros, or with `mirror` the image's reflection."""
    count, channels, height, width = images.shape
    # One zero before the image and two after it give every clipped position four neighbours.
    pitch, plane = width + 3, (height + 3) * (width + 3)
    padded = np.zeros((channels, count, height + 3, pitch), images.dtype)
    padded[:, :, 1:-2, 1:-2] = images.swapaxes(0, 1)

    matrices = maps.swapaxes(0, 1).copy()
    matrices[:, :, 2] += [[(height + 1) / 2], [(width + 1) / 2]]
    source = np.einsum("ink,kp->inp", matrices.astype(np.float32), _centred_grid(*size))
    for places, side in zip(source, (height, width), strict=True):
        if mirror:
            places[:] = side + 0.5 - np.abs((places - 0.5) % (2 * side) - side)
        np.clip(places, int(mirror), side + 1 - mirror, out=places)
    whole = np.rint(source) if nearest else np.floor(source)
    source -= whole
    down, across = source
    rows, columns = whole.astype(np.int32)
    rows *= pitch
    rows += columns
    rows += np.arange(0, count * plane, plane, dtype=np.int32)[:, None]
    corner = rows.astype(np.intp)

    result = np.empty((count, channels, *size), images.dtype if nearest else np.float32)
    for channel, flat in enumerate(padded.reshape(channels, -1)):
        values = flat.take(corner, mode="wrap")
        if not nearest:
            near = [flat[offset:].take(corner, mode="wrap") for offset in (1, pitch, pitch + 1)]
            values = _blend(_blend(values, near[0], across), _blend(near[1], near[2], across), down)
        result[:, channel] = values.reshape(count, *size)
    return result


@lru_cache(maxsize=8)
def _centred_grid(height: int, width: int) -> NDArray[np.float32]:
    rows, columns = np.indices((height, width)).reshape(2, -1)
    grid = [rows - (height - 1) / 2, columns - (width - 1) / 2, np.ones(height * width)]
    return np.array(grid, np.float32)


def _blend(first: Array, second: Array, weight: Array) -> NDArray[np.float32]:
    """`first + weight * (second - first)`, reusing the arguments' memory where it can."""
    first, second = first.astype(np.float32, copy=False), second.astype(np.float32, copy=False)
    second -= first
    second *= weight
    second += first
    return second


def zoom(images: Array, maps: Array) -> Array:
    """Maps that only scale and move, within the image: whole rows are blended, then columns."""
    count, channels = images.shape[:2]
    planes = np.arange(count * channels).reshape(count, channels, 1)
    for axis in (0, 1):
        height, width = images.shape[2:]
        middle = (height - 1) / 2
        scale, offset = maps[:, axis, axis, None, None], maps[:, axis, 2, None, None]
        source = np.clip((np.arange(height) - middle) * scale + offset + middle, 0, height - 1)
        above = source.astype(np.intp)
        below = np.minimum(above + 1, height - 1)
        rows = images.reshape(-1, width)
        images = _blend(
            rows.take(planes * height + above, axis=0),
            rows.take(planes * height + below, axis=0),
            (source - above).astype(np.float32)[..., None],
        ).swapaxes(2, 3)
    return images


def windows(images: Array, maps: Array, size: Size) -> Array:
    """Maps that only move, by whole pixels. Beyond the edge lies the image's reflection."""
    spare = np.subtract(images.shape[2:], size)
    corners = np.rint(maps[:, :, 2] + spare / 2).astype(np.intp)
    margins = np.maximum(np.maximum(-corners, corners - spare).max(axis=0), 0)
    if margins.any():
        images = np.pad(images, [(0, 0), (0, 0), *zip(margins, margins, strict=True)], "symmetric")
    views = np.lib.stride_tricks.sliding_window_view(images, size, axis=(2, 3))
    tops, lefts = (corners + margins).T
    return np.asarray(views[np.arange(len(images)), :, tops, lefts])


def shift(images: Array, maps: Array, reach: int) -> Array:
    """Maps that only move, by up to `reach` whole pixels. Beyond the edge lie zeros."""
    count, channels, height, width = images.shape
    # In a flattened plane a shift is an offset, so each plane is one contiguous copy.
    # The columns that wrap round from the neighbouring row are then masked.
    margin, area = reach * (width + 1 if height > 1 else 1), height * width
    padded = np.zeros((count, channels, area + 2 * margin), images.dtype)
    padded[:, :, margin : margin + area] = images.reshape(count, channels, area)
    runs = np.ndarray(
        (count, channels, 2 * margin + 1, area),
        images.dtype,
        padded,
        strides=(*padded.strides, padded.itemsize),
    )
    rows, columns = maps[:, :, 2].astype(np.intp).T
    shifted: Array = runs[np.arange(count), :, rows * width + columns + margin]
    raw = shifted.view(np.uint8)
    raw &= _column_masks(reach, height, width, images.itemsize).take(columns + reach, axis=0)
    return shifted.reshape(images.shape)


@lru_cache(maxsize=8)
def _column_masks(reach: int, height: int, width: int, itemsize: int) -> NDArray[np.uint8]:
    """For each sideways shift, 255 at the bytes of a plane that come from inside the image."""
    source = np.arange(width) + np.arange(-reach, reach + 1)[:, None, None]
    inside = ((source >= 0) & (source < width)).astype(np.uint8) * np.uint8(255)
    return np.tile(inside.repeat(itemsize, axis=2), height)
