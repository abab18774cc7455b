"""Random changes to training images: `augmentation(images, rng)` returns a changed NCHW batch."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cnn.core.arguments import flag, number, whole_number
from cnn.core.arrays import Array
from cnn.data import warping
from cnn.data.handwriting import Upstroke
from cnn.data.warping import Size

_FEWEST_PIXELS = 1 << 16  # that an augmentation takes at once
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def augment(
    augmentations: Iterable[Callable[..., Array]],
    images: Array,
    targets: Any,
    rng: "np.random.Generator",
) -> tuple[Array, Any]:
    """A batch of images or signals after each augmentation. Targets shaped like them move too."""
    for change in augmentations:
        if isinstance(change, Upstroke):
            images = change(images, targets, rng)
            continue
        if not isinstance(change, Augmentation):
            images = change(images, rng)
            continue
        planes = images[:, :, None] if images.ndim == 3 else images
        if isinstance(change, Movement) and _cover(targets, images):
            height = 1 if images.ndim == 3 else targets.shape[-2]
            layers = targets.reshape(len(targets), -1, height, targets.shape[-1])
            planes, layers = change.together(planes, layers, rng)
            sides = images.ndim - 2
            targets = layers.reshape(*targets.shape[:-sides], *layers.shape[-sides:])
        else:
            planes = change(planes, rng)
        images = planes[:, :, 0] if images.ndim == 3 else planes
    return images, targets


def augment_alike(
    augmentations: Sequence[Callable[..., Array]],
    inputs: Sequence[Array],
    targets: Array,
    rng: "np.random.Generator",
) -> list[Array]:
    """A model's inputs, and then its targets. Its images may lie over each other, so move alike.

    Each gets the same draws, for so few samples at a time that no augmentation cuts them up.
    """
    images = [place for place, x in enumerate(inputs) if x.ndim > 2]
    step, parts = max(1, _FEWEST_PIXELS // max(x[0].size for x in inputs)), []
    for start in range(0, len(targets), step):
        *part, moved = (x[start : start + step] for x in (*inputs, targets))
        for change in augmentations:
            seed, unmoved = rng.integers(2**63), moved
            for i in reversed(images):  # the targets follow the first
                part[i], moved = augment([change], part[i], unmoved, np.random.default_rng(seed))
        parts.append((*part, moved))
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


def _cover(targets: Any, images: Array) -> bool:
    """Whether the targets have a value for each place in the images, at some resolution."""
    shape: Size = getattr(targets, "shape", ())
    if images.ndim == 3:
        return len(shape) == 3 or shape[1:] == images.shape[2:]
    if images.ndim != 4 or len(shape) < 3 or shape[-2:] == (1, 1):
        return False
    return len(shape) == 4 or bool(shape[1] * images.shape[3] == shape[2] * images.shape[2])


class Augmentation(ABC):
    """Changes each image by its own random draw. The result has the input's type."""

    _pixels_at_once: ClassVar[int] = 1 << 18  # so that the temporaries stay in cache

    def __call__(self, images: Array, rng: "np.random.Generator") -> Array:
        return self._in_parts(lambda part: [self._apply(part, rng)], images)[0]

    def _in_parts(self, change: Callable[..., list[Array]], *batches: Array) -> list[Array]:
        if batches[0].ndim != 4:
            raise ValueError(
                f"{type(self).__name__} needs images of shape (N, C, H, W), got {batches[0].shape}"
            )
        if not batches[0].size:
            return [batch.copy() for batch in batches]
        count, step = len(batches[0]), max(1, self._pixels_at_once // batches[0][0].size)
        results: list[Array] = []
        for start in range(0, count, step):
            parts = change(*(batch[start : start + step] for batch in batches))
            for index, part in enumerate(parts):
                if not start:
                    results.append(np.empty((count, *part.shape[1:]), batches[index].dtype))
                if part.dtype.kind != batches[index].dtype.kind:
                    np.rint(part, out=part)
                results[index][start : start + step] = part
        return results

    @abstractmethod
    def _apply(self, images: Array, rng: "np.random.Generator") -> Array: ...


class Movement(Augmentation):
    """Moves pixels, by an affine map for each image, as `warping` describes them."""

    _whole_pixels: ClassVar[bool] = False

    def together(self, images: Array, targets: Array, rng: "np.random.Generator") -> list[Array]:
        """Images and NCHW targets, moved alike. Integer targets are classes, and never blended.

        Gaps are mirrored, since no one value would be a right target for an empty one.
        """

        def move(images: Array, targets: Array) -> list[Array]:
            size = images.shape[2:]
            maps = self._draw(len(images), size, rng)
            return [
                self._mirrored(images, maps, size, nearest=False),
                self._mirrored(targets, maps, size, nearest=targets.dtype.kind != "f"),
            ]

        return self._in_parts(move, images, targets)

    def _apply(self, images: Array, rng: "np.random.Generator") -> Array:
        return self._move(images, self._draw(len(images), images.shape[2:], rng))

    @abstractmethod
    def _draw(self, count: int, size: Size, rng: "np.random.Generator") -> Array: ...

    def _size(self, size: Size) -> Size:
        return size

    def _move(self, images: Array, maps: Array) -> Array:
        return warping.warp(images, maps, images.shape[2:], mirror=False)

    def _mirrored(self, batch: Array, maps: Array, size: Size, nearest: bool) -> Array:
        """`batch` may be finer or coarser than the images of `size` that the maps are for."""
        own = batch.shape[2:]
        if own == size and self._whole_pixels:
            return warping.windows(batch, maps, self._size(size))
        alike = size[0] == 1 or own[0] * size[1] == own[1] * size[0]
        if not alike or (own[1] % size[1] and size[1] % own[1]):
            raise ValueError(
                f"{type(self).__name__} cannot move targets of size {own} with images of size "
                f"{size}: make one a whole multiple of the other, or use only Flip and Turn"
            )
        ratios = np.divide(own, size)
        maps = maps.copy()
        maps[:, :, 2] *= ratios
        sides = tuple(np.rint(ratios * self._size(size)).astype(int).tolist())
        return warping.warp(batch, maps, sides, mirror=True, nearest=nearest)


def _scale_and_move(scales: Any, offsets: Array) -> Array:
    """The maps for scales and offsets along the two axes, of shape (2, N)."""
    maps = np.zeros((offsets.shape[1], 2, 3))
    maps[:, 0, 0], maps[:, 1, 1] = scales
    maps[:, :, 2] = offsets.T
    return maps


@dataclass(frozen=True)
class Shift(Movement):
    """Moves each image by up to `pixels` along both axes, and fills the gap with zeros."""

    pixels: int = 2
    _whole_pixels = True

    def __post_init__(self) -> None:
        whole_number("pixels", self.pixels, 0, 1024)

    def _draw(self, count: int, size: Size, rng: "np.random.Generator") -> Array:
        height, width = size
        if self.pixels >= max(height, width):
            raise ValueError(
                f"Shift({self.pixels}) would move {height}×{width} images out of sight: "
                "use fewer pixels"
            )
        offsets = np.floor(rng.random((2, count)) * (2 * self.pixels + 1)) - self.pixels
        offsets[0] *= height > 1  # a signal moves only along its length
        return _scale_and_move((1, 1), offsets)

    def _move(self, images: Array, maps: Array) -> Array:
        return warping.shift(images, maps, int(self.pixels))


@dataclass(frozen=True)
class RandomCrop(Movement):
    """Cuts a window of up to `size` pixels a side out of each image, so the result is smaller."""

    size: int = 128
    _whole_pixels = True
    _pixels_at_once = 1 << 24

    def __post_init__(self) -> None:
        whole_number("size", self.size)

    def _size(self, size: Size) -> Size:
        return tuple(min(self.size, side) for side in size)

    def _draw(self, count: int, size: Size, rng: "np.random.Generator") -> Array:
        spare = np.subtract(size, self._size(size))[:, None]
        return _scale_and_move((1, 1), np.floor(rng.random((2, count)) * (spare + 1)) - spare / 2)

    def _move(self, images: Array, maps: Array) -> Array:
        return warping.windows(images, maps, self._size(images.shape[2:]))


@dataclass(frozen=True)
class Crop(Movement):
    """Enlarges a random window to full size. It spans at least the share `scale` of each side.

    Its width over its height may differ from the image's by up to the factor `aspect`.
    """

    scale: float = 0.75
    aspect: float = 1.0
    _pixels_at_once = _FEWEST_PIXELS

    def __post_init__(self) -> None:
        number("scale", self.scale, 0.05, 1)
        number("aspect", self.aspect, 1, 4)

    def _draw(self, count: int, size: Size, rng: "np.random.Generator") -> Array:
        draws = rng.random((3, count))
        scales = np.tile(self.scale + (1 - self.scale) * draws[0], (2, 1))
        if self.aspect > 1:
            stretch = self.aspect ** rng.uniform(-0.5, 0.5, count)
            scales = np.clip(scales * [stretch, 1 / stretch], self.scale, 1)
        offsets = (draws[1:] - 0.5) * (1 - scales) * (np.array(size)[:, None] - 1)
        return _scale_and_move(scales, offsets)

    def _move(self, images: Array, maps: Array) -> Array:
        return warping.zoom(images, maps)


@dataclass(frozen=True)
class Affine(Movement):
    """Turns, scales, shears and moves each image about its centre, and fills the gaps with zeros.

    Each argument is the largest change either way: `degrees` and `shear` are angles, `scale` is a
    share of the size, and `pixels` is a distance, which need not be whole.
    """

    degrees: float = 10.0
    scale: float = 0.1
    shear: float = 0.0
    pixels: float = 0.0
    _pixels_at_once = _FEWEST_PIXELS

    def __post_init__(self) -> None:
        number("degrees", self.degrees, 0, 180)
        number("scale", self.scale, 0, 0.9)
        number("shear", self.shear, 0, 60)
        number("pixels", self.pixels, 0, 1024)

    def _draw(self, count: int, size: Size, rng: "np.random.Generator") -> Array:
        limits = [math.radians(self.degrees), self.scale, math.radians(self.shear), self.pixels]
        angle, zoom, shear, up, left = (rng.uniform(-1, 1, (count, 5)) * [*limits, self.pixels]).T
        if size[0] == 1:  # a signal is only stretched and moved along its length
            angle = shear = up = np.zeros(count)
        cos, sin, slant = np.cos(angle) / (1 + zoom), np.sin(angle) / (1 + zoom), np.tan(shear)
        maps = [[cos, -sin, up], [sin + slant * cos, cos - slant * sin, left]]
        return np.array(maps).transpose(2, 0, 1)


class _Symmetry(Movement):
    """Draws a choice for each image in place of a map. It leaves no gaps, at any resolution."""

    def _mirrored(self, batch: Array, maps: Array, size: Size, nearest: bool) -> Array:
        return self._move(batch, maps)


@dataclass(frozen=True)
class Flip(_Symmetry):
    """Mirrors an image left to right, or top to bottom, with the given probability."""

    probability: float = 0.5
    vertical: bool = False

    def __post_init__(self) -> None:
        number("probability", self.probability, 0, 1)
        flag("vertical", self.vertical)

    def _draw(self, count: int, size: Size, rng: "np.random.Generator") -> Array:
        return np.flatnonzero(rng.random(count) < self.probability)

    def _move(self, images: Array, maps: Array) -> Array:
        result = np.array(images, order="C")
        result[maps] = np.flip(result[maps], 2 if self.vertical else 3)
        return result


@dataclass(frozen=True)
class Turn(_Symmetry):
    """Turns each image by none to three quarters; one that is not square, by none or a half."""

    def _draw(self, count: int, size: Size, rng: "np.random.Generator") -> Array:
        return rng.integers(0, 4, count) & (3 if size[0] == size[1] else 2)

    def _move(self, images: Array, maps: Array) -> Array:
        result = np.array(images, order="C")
        for quarters in set(maps.tolist()) - {0}:
            result[maps == quarters] = np.rot90(images[maps == quarters], quarters, (2, 3))
        return result


@dataclass(frozen=True)
class Erase(Augmentation):
    """With the given probability, zeroes a rectangle of up to the share `area` of an image."""

    probability: float = 0.5
    area: float = 0.25

    def __post_init__(self) -> None:
        number("probability", self.probability, 0, 1)
        number("area", self.area, 0, 1)

    def _apply(self, images: Array, rng: "np.random.Generator") -> Array:
        size = np.array(images.shape[2:])[:, None]
        chosen = np.flatnonzero(rng.random(len(images)) < self.probability)
        draws = rng.random((4, len(chosen)))
        share, aspect = self.area * (0.1 + 0.9 * draws[0]), 3 ** (2 * draws[1] - 1)
        aspect = aspect if images.shape[2] > 1 else 1.001 / share  # a stretch of a signal
        sides = np.minimum(np.sqrt([share * aspect, share / aspect]) * size, size).astype(np.intp)
        start = (draws[2:] * (size - sides + 1)).astype(np.intp)
        result = np.array(images, order="C")
        for index, top, left, bottom, right in np.vstack([chosen, start, start + sides]).T.tolist():
            result[index, :, top:bottom, left:right] = 0
        return result


@dataclass(frozen=True)
class Jitter(Augmentation):
    """Changes brightness, contrast and saturation, each by up to that share either way."""

    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.2

    def __post_init__(self) -> None:
        for name in ("brightness", "contrast", "saturation"):
            number(name, getattr(self, name), 0, 1)

    def _apply(self, images: Array, rng: "np.random.Generator") -> Array:
        limits = np.reshape([self.brightness, self.contrast, self.saturation], (3, 1, 1, 1, 1))
        draws = 1 + limits * rng.uniform(-1, 1, (3, len(images), 1, 1, 1))
        brightness, contrast, saturation = draws.astype(np.float32)
        values = images.astype(np.float32, order="C")
        if images.shape[1] == 3 and images.shape[2] > 1:
            grey = np.einsum("nchw,c->nhw", values, _LUMA)[:, None]
        else:
            grey, saturation = values.mean(axis=(2, 3), keepdims=True), np.float32(1)
        mean, gain = grey.mean(axis=(2, 3), keepdims=True), brightness * contrast
        values *= gain * saturation
        values += gain * (1 - saturation) * grey + (brightness - gain) * mean
        return values.clip(0, 255, out=values) if images.dtype == np.uint8 else values


@dataclass(frozen=True)
class Noise(Augmentation):
    """Adds Gaussian noise. `std` is on the network's scale, where pixels run from 0 to 1."""

    std: float = 0.05

    def __post_init__(self) -> None:
        number("std", self.std, 0, 1e6)

    def _apply(self, images: Array, rng: "np.random.Generator") -> Array:
        pixels = images.dtype == np.uint8
        draws = rng.integers(2**64, size=-(-images.size // 4), dtype=np.uint64).view(np.uint16)
        levels = _normal_quantiles() * np.float32(self.std * (255 if pixels else 1))
        values = levels.take(draws[: images.size], mode="wrap").reshape(images.shape)
        values += images
        return values.clip(0, 255, out=values) if pixels else values


@functools.cache
def _normal_quantiles() -> Array:
    """One for each value of 16 bits. Looking them up is four times as fast as drawing."""
    from statistics import NormalDist

    return np.array([*map(NormalDist().inv_cdf, (np.arange(2**16) + 0.5) / 2**16)], np.float32)


AUGMENTATIONS: dict[str, type] = {
    kind.__name__: kind
    for kind in (Shift, Flip, Turn, Crop, RandomCrop, Affine, Erase, Jitter, Noise, Upstroke)
}
