"""The values that a training set holds, and which of them stand for black and white."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cnn.core.arrays import Array

Ends = tuple[tuple[float, ...], tuple[float, ...]]  # black and white: one each, or one a channel

_USUAL_ENDS = [(0, 1), (-1, 1), (-0.5, 0.5), (0, 255), (0, 1023), (0, 4095), (0, 16383), (0, 65535)]
IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # of 8-bit pixels


class Levels(NamedTuple):
    lows: Array  # of each channel
    highs: Array
    whole: bool


def measure(blocks: Iterable[Array], name: str = "images") -> Levels:
    """The levels of a set that comes in blocks, with its channels along the second axis."""
    lows, highs, whole = [], [], True
    for block in blocks:
        axes = (0, *range(2, block.ndim)) if block.ndim > 2 and block.shape[1] <= 4 else None
        if block.dtype == np.uint8 and (block.min(), block.max()) == (0, 255):
            return Levels(np.zeros(1), np.full(1, 255.0), True)
        lows.append(block.min(axes))
        highs.append(block.max(axes))
        whole = whole and is_whole(block)
    low, high = np.min(lows, 0).astype(float).ravel(), np.max(highs, 0).astype(float).ravel()
    if not np.isfinite([low, high]).all():
        raise ValueError(f"the {name} hold NaN or infinite values: remove or fill them")
    return Levels(low, high, whole)


def is_whole(array: Array) -> bool:
    if array.dtype.kind != "f":
        return True
    # The first row of fractions nearly always gives them away.
    return all((part == np.rint(part)).all() for part in (array[:1], array[1:]))


def black_and_white(levels: Levels, sample: Array) -> Ends | None:
    """What an 8-bit file's 0 and 255 become in a set like this NCHW sample, if it can be known."""
    low, high = levels.lows.min(), levels.highs.max()
    if levels.whole and low >= 0 and high <= 255:
        # Few levels, such as 0 to 15, are told from dark pictures by how many reach the top.
        saturated = np.mean((sample == high).reshape(len(sample), -1).any(axis=1)) >= 0.25
        return (0.0,), (float(high) if 0 < high <= 127 and saturated else 255.0,)
    # Pixels that were scaled or standardised still lie on 256 evenly spaced levels.
    exact: list[tuple[object, object]] = [*_USUAL_ENDS]
    if sample.shape[1] == 3:
        exact.append(tuple((np.array([[0], [255]]) - IMAGENET_MEAN) / IMAGENET_STD))
    if low < 0 < high:
        exact += [(low, high)] + [(levels.lows, levels.highs)] * all(levels.lows < levels.highs)
    for ends in exact:
        black, white = (np.asarray(end, float).reshape(-1, 1, 1) for end in ends)
        fills = high - low > (white - black).max() / 16
        if fills and all(
            _are_bytes((part - black) * (255 / (white - black))) for part in sample[:64]
        ):
            return tuple(black.ravel().tolist()), tuple(white.ravel().tolist())
    for start, end in _USUAL_ENDS:
        slack = (end - start) * (0.05 if start else 0.3)  # resampling overshoots
        fills = high - low > (end - start) / 2 or (start, end) == (0, 1)
        if fills and start - slack <= low and high <= end + slack:
            return (float(start),), (float(end),)
    return None


def span(levels: Levels, ends: Ends | None) -> bool:
    """Whether a grey set's levels reach from black to white, or nearly."""
    if ends is None:
        return False
    [black], [white] = ends
    slack = (white - black) / 10
    return bool(levels.lows.min() < black + slack and levels.highs.max() > white - slack)


def at_depth(values: Array, depth: type[np.generic]) -> Array:
    """A file's values at another depth, as a viewer shows it: for a stray file, not for a set."""
    if values.dtype == depth:
        return values
    if values.dtype.kind == "f":
        white = next((white for white in (1, 255) if values.max() < 2 * white), 65535)
    else:
        white = np.iinfo(values.dtype).max
    shades = values / np.float32(white)
    if depth == np.float32:
        return np.asarray(shades, depth)
    return np.asarray(np.rint(shades.clip(0, 1) * (255 if depth == np.uint8 else 65535)), depth)


def _are_bytes(values: Array) -> bool:
    return bool(np.abs(values - np.clip(np.rint(values), 0, 255)).max() < 0.1)
