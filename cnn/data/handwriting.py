"""The 1 as much of the world writes it, and few of MNIST's writers did."""

from dataclasses import dataclass

import numpy as np

from cnn.core.arguments import number, whole_number
from cnn.core.arrays import Array
from cnn.data import warping


@dataclass(frozen=True)
class Upstroke:
    """With the given probability, adds an upstroke to a 1, and sometimes a foot.

    It is for light digits on black. `label` is the index of the class of ones.
    """

    probability: float = 0.15
    label: int = 1

    def __post_init__(self) -> None:
        number("probability", self.probability, 0, 1)
        whole_number("label", self.label, 0)

    def __call__(self, images: Array, labels: Array, rng: "np.random.Generator") -> Array:
        if images.ndim != 4 or np.shape(labels) != images.shape[:1]:
            raise ValueError("Upstroke needs images of shape (N, C, H, W), and a class for each")
        rows = np.flatnonzero((rng.random(len(images)) < self.probability) & (labels == self.label))
        rows = rows[(images[rows] > 0).any(axis=(1, 2, 3))]
        result = np.array(images)
        if len(rows):
            ink = images[rows].max(axis=1).clip(0).astype(np.float32)
            lines = _draw(_strokes(*_ends(ink), rng.random((4, len(rows)))), ink, rng)
            result[rows] = _recentred(np.maximum(images[rows], lines[:, None]), ink)
        return result


# A place is a complex number: its column, plus i times its row.


def _strokes(top: Array, bottom: Array, draws: Array) -> list[tuple[Array, Array]]:
    stem = bottom - top
    # The upstroke always slopes down from the top: a level one would make a 7.
    angle = np.minimum(np.angle(stem) + np.radians(20 + 35 * draws[0]), np.radians(155))
    upstroke = np.abs(stem) * (0.25 + 0.6 * draws[1]) * np.exp(1j * angle)
    foot = np.abs(stem) * (0.2 + 0.2 * draws[2]) * (draws[3] < 0.3)
    return [(top, top + upstroke), (bottom - foot, bottom + foot)]


def _places(ink: Array) -> Array:
    return np.asarray(np.arange(ink.shape[2]) + 1j * np.arange(ink.shape[1])[:, None], np.complex64)


def _centre(ink: Array) -> Array:
    return np.asarray((ink * _places(ink)).sum(axis=(1, 2)) / ink.sum(axis=(1, 2)))


def _ends(ink: Array) -> tuple[Array, Array]:
    """The middle of the ink in each image's first two rows that have any, and in its last two."""
    marks = ink >= ink.max(axis=(1, 2), keepdims=True) / 2
    inked = marks.any(axis=2)
    counts = inked.cumsum(axis=1), inked[:, ::-1].cumsum(axis=1)[:, ::-1]
    top, bottom = (_centre(marks & (count <= 2)[..., None]) for count in counts)
    return top, bottom


def _draw(lines: list[tuple[Array, Array]], ink: Array, rng: "np.random.Generator") -> Array:
    """Straight lines, each image's as bright as its `ink`."""
    distance = np.full(ink.shape, np.inf, np.float32)
    for line in lines:
        start, end = (place.astype(np.complex64)[:, None, None] for place in line)
        places, along = _places(ink) - start, end - start + 1e-6
        nearest = (places / along).real.clip(0, 1) * along
        np.minimum(distance, np.abs(places - nearest), out=distance)
    radius = ink.shape[1] * rng.uniform(0.03, 0.05, (len(ink), 1, 1))
    return np.asarray((radius + 0.5 - distance).clip(0, 1) * ink.max(axis=(1, 2), keepdims=True))


def _recentred(images: Array, before: Array) -> Array:
    """Move the centre of mass back to where it was, to the nearest pixel."""
    drift = _centre(images.max(axis=1)) - _centre(before)
    maps = np.zeros((len(images), 2, 3))
    maps[:, :, 2] = np.rint(np.column_stack([drift.imag, drift.real]))
    return warping.shift(images, maps, int(np.abs(maps).max()))
