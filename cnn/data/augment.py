"""Random changes to training images: `augmentation(images, rng)` returns a changed NCHW batch."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cnn.core.arguments import flag, number, whole_number

Images = NDArray[Any]


class Augmentation(ABC):
    """Changes each image by its own random draw. The result has the input's shape and type."""

    _pixels_at_once: ClassVar[int] = 1 << 18  # so that the temporaries stay in cache

    def __call__(self, images: Images, rng: "np.random.Generator") -> Images:
        if images.ndim != 4:
            raise ValueError(
                f"{type(self).__name__} needs images of shape (N, C, H, W), got {images.shape}"
            )
        result = np.empty(images.shape, images.dtype)
        if images.size:
            step = max(1, self._pixels_at_once // images[0].size)
            for start in range(0, len(images), step):
                values = self._apply(images[start : start + step], rng)
                if values.dtype.kind != images.dtype.kind:
                    np.rint(values, out=values)
                result[start : start + step] = values
        return result

    @abstractmethod
    def _apply(self, images: Images, rng: "np.random.Generator") -> Images: ...


@dataclass(frozen=True)
class Shift(Augmentation):
    """Moves each image by up to `pixels` along both axes, and fills the gap with zeros."""

    pixels: int = 2

    def __post_init__(self) -> None:
        whole_number("pixels", self.pixels, 0, 1024)

    def _apply(self, images: Images, rng: "np.random.Generator") -> Images:
        count, channels, height, width = images.shape
        reach = int(self.pixels)
        if reach >= max(height, width):
            raise ValueError(
                f"Shift({reach}) would move {height}×{width} images out of sight: use fewer pixels"
            )
        # In a flattened plane a shift is an offset, so each plane is one contiguous copy.
        # The columns that wrap round from the neighbouring row are then masked.
        margin, area = reach * (width + 1), height * width
        padded = np.zeros((count, channels, area + 2 * margin), images.dtype)
        padded[:, :, margin : margin + area] = images.reshape(count, channels, area)
        windows = np.ndarray(
            (count, channels, 2 * margin + 1, area),
            images.dtype,
            padded,
            strides=(*padded.strides, padded.itemsize),
        )
        rows, columns = (rng.random((2, count)) * (2 * reach + 1)).astype(np.intp)
        shifted: Images = windows[np.arange(count), :, rows * width + columns]
        raw = shifted.view(np.uint8)
        raw &= _column_masks(reach, height, width, images.itemsize).take(columns, axis=0)
        return shifted.reshape(images.shape)


@lru_cache(maxsize=8)
def _column_masks(reach: int, height: int, width: int, itemsize: int) -> NDArray[np.uint8]:
    """For each sideways shift, 255 at the bytes of a plane that come from inside the image."""
    source = np.arange(width) + np.arange(-reach, reach + 1)[:, None, None]
    inside = ((source >= 0) & (source < width)).astype(np.uint8) * np.uint8(255)
    return np.tile(inside.repeat(itemsize, axis=2), height)


@dataclass(frozen=True)
class Flip(Augmentation):
    """Mirrors an image left to right, or top to bottom, with the given probability."""

    probability: float = 0.5
    vertical: bool = False

    def __post_init__(self) -> None:
        number("probability", self.probability, 0, 1)
        flag("vertical", self.vertical)

    def _apply(self, images: Images, rng: "np.random.Generator") -> Images:
        chosen = np.flatnonzero(rng.random(len(images)) < self.probability)
        result = np.array(images, order="C")
        result[chosen] = np.flip(result[chosen], 2 if self.vertical else 3)
        return result


@dataclass(frozen=True)
class Erase(Augmentation):
    """With the given probability, zeroes a rectangle of up to the share `area` of an image."""

    probability: float = 0.5
    area: float = 0.25

    def __post_init__(self) -> None:
        number("probability", self.probability, 0, 1)
        number("area", self.area, 0, 1)

    def _apply(self, images: Images, rng: "np.random.Generator") -> Images:
        size = np.array(images.shape[2:])[:, None]
        chosen = np.flatnonzero(rng.random(len(images)) < self.probability)
        draws = rng.random((4, len(chosen)))
        share, aspect = self.area * (0.1 + 0.9 * draws[0]), 3 ** (2 * draws[1] - 1)
        sides = np.minimum(np.sqrt([share * aspect, share / aspect]) * size, size).astype(np.intp)
        start = (draws[2:] * (size - sides + 1)).astype(np.intp)
        result = np.array(images, order="C")
        for index, top, left, bottom, right in np.vstack([chosen, start, start + sides]).T.tolist():
            result[index, :, top:bottom, left:right] = 0
        return result


def _blend(first: Images, second: Images, weight: Images) -> NDArray[np.float32]:
    """`first + weight * (second - first)`, reusing the arguments' memory where it can."""
    first, second = first.astype(np.float32, copy=False), second.astype(np.float32, copy=False)
    second -= first
    second *= weight
    second += first
    return second


@dataclass(frozen=True)
class Crop(Augmentation):
    """Enlarges a random window to full size. It spans at least the share `scale` of each side."""

    scale: float = 0.75
    _pixels_at_once = 1 << 16

    def __post_init__(self) -> None:
        number("scale", self.scale, 0.05, 1)

    def _apply(self, images: Images, rng: "np.random.Generator") -> NDArray[np.float32]:
        count, channels = images.shape[:2]
        scale, *places = rng.random((3, count, 1, 1))
        scale = self.scale + (1 - self.scale) * scale
        planes = np.arange(count * channels).reshape(count, channels, 1)
        for place in places:  # stretch whole rows, transpose, and do the same again
            height, width = images.shape[2:]
            source = (np.arange(height) * scale + place * (1 - scale) * (height - 1))[..., None]
            above = source[..., 0].astype(np.intp)
            below = np.minimum(above + 1, height - 1)
            rows = images.reshape(-1, width)
            images = _blend(
                rows.take(planes * height + above, axis=0),
                rows.take(planes * height + below, axis=0),
                (source - above[..., None]).astype(np.float32),
            ).swapaxes(2, 3)
        return images


@dataclass(frozen=True)
class Affine(Augmentation):
    """Turns, scales, shears and moves each image about its centre, and fills the gaps with zeros.

    Each argument is the largest change either way: `degrees` and `shear` are angles, `scale` is a
    share of the size, and `pixels` is a distance, which need not be whole.
    """

    degrees: float = 10.0
    scale: float = 0.1
    shear: float = 0.0
    pixels: float = 0.0
    _pixels_at_once = 1 << 16

    def __post_init__(self) -> None:
        number("degrees", self.degrees, 0, 180)
        number("scale", self.scale, 0, 0.9)
        number("shear", self.shear, 0, 60)
        number("pixels", self.pixels, 0, 1024)

    def _apply(self, images: Images, rng: "np.random.Generator") -> NDArray[np.float32]:
        count, channels, height, width = images.shape
        # One zero before the image and two after it give every clipped position four neighbours.
        pitch, plane = width + 3, (height + 3) * (width + 3)
        padded = np.zeros((channels, count, height + 3, pitch), images.dtype)
        padded[:, :, 1:-2, 1:-2] = images.swapaxes(0, 1)

        source = self._sources(count, height, width, rng)
        np.clip(source[0], 0, height + 1, out=source[0])
        np.clip(source[1], 0, width + 1, out=source[1])
        whole = np.floor(source)
        source -= whole
        down, across = source
        rows, columns = whole.astype(np.int32)
        rows *= pitch
        rows += columns
        corner = np.add(rows, np.arange(0, count * plane, plane)[:, None])

        result = np.empty(images.shape, np.float32)
        for channel, flat in enumerate(padded.reshape(channels, -1)):
            near = [flat[offset:].take(corner, mode="wrap") for offset in (0, 1, pitch, pitch + 1)]
            upper, lower = _blend(near[0], near[1], across), _blend(near[2], near[3], across)
            result[:, channel] = _blend(upper, lower, down).reshape(count, height, width)
        return result

    def _sources(
        self, count: int, height: int, width: int, rng: "np.random.Generator"
    ) -> NDArray[np.float32]:
        """The row and column that each pixel is read from, counted from 1: shape (2, N, H * W)."""
        limits = [math.radians(self.degrees), self.scale, math.radians(self.shear), self.pixels]
        angle, zoom, shear, up, left = (rng.uniform(-1, 1, (count, 5)) * [*limits, self.pixels]).T
        cos, sin, slant = np.cos(angle) / (1 + zoom), np.sin(angle) / (1 + zoom), np.tan(shear)
        matrix = [
            [cos, -sin, up + (height + 1) / 2],
            [sin + slant * cos, cos - slant * sin, left + (width + 1) / 2],
        ]
        sources: NDArray[np.float32] = np.einsum(
            "ikn,kp->inp", np.array(matrix, np.float32), _centred_grid(height, width)
        )
        return sources


@lru_cache(maxsize=8)
def _centred_grid(height: int, width: int) -> NDArray[np.float32]:
    """Each pixel's (row, column, 1), measured from the image's centre."""
    rows, columns = np.indices((height, width)).reshape(2, -1)
    grid = [rows - (height - 1) / 2, columns - (width - 1) / 2, np.ones(height * width)]
    return np.array(grid, np.float32)


AUGMENTATIONS: dict[str, type] = {
    kind.__name__: kind for kind in (Shift, Flip, Crop, Affine, Erase)
}
