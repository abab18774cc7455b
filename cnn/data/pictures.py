"""The rule by which an image file becomes a network's input, and how to tell it from the data."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnn.core.arrays import Array
from cnn.models.specs import named_arguments

MAX_SIDE = 4096

_SAMPLE_PIXELS = 200_000
_CHOICES = {"mode": ("crop", "glyph"), "ink": ("dark", "light"), "centre": ("mass", "box")}
_GLYPH_ONLY = ("box", "stroke", "centre")


@dataclass(frozen=True)
class Picture:
    """How to make an image of `shape` (channels, height, width) from a picture.

    Mode `"crop"` resizes the short side and keeps the middle. Mode `"glyph"` finds one character
    and redraws it as the training set's were: its long side is the share `box` of the image, its
    strokes are the share `stroke` of that side, and the `centre` of its mass or box is in the
    middle. `ink` says whether marks are dark on white or light on black. The defaults are MNIST's.
    """

    mode: str = "glyph"
    shape: tuple[int, int, int] = (1, 28, 28)
    ink: str = "light"
    box: float = 0.71
    stroke: float = 0.14
    centre: str = "mass"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"picture: {name} must be {' or '.join(choices)}, got {value!r}")
        for name in ("box", "stroke"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0.01 <= value <= 1:
                raise ValueError(f"picture: {name} must be a share from 0.01 to 1, got {value!r}")
        if not _is_picture_shape(self.shape):
            raise ValueError(
                "picture: shape must be [channels, height, width], with 1 or 3 channels and "
                f"sides up to {MAX_SIDE}, got {self.shape!r}"
            )
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))

    def to_config(self) -> dict[str, Any]:
        """A plain value for YAML or JSON."""
        config = {"mode": self.mode, "shape": list(self.shape), "ink": self.ink}
        if self.mode == "glyph":
            config |= {name: getattr(self, name) for name in _GLYPH_ONLY}
        return config

    @classmethod
    def from_config(cls, value: Any) -> "Picture":
        """The reverse of `to_config`. A mode's name alone stands for its defaults."""
        if isinstance(value, str):
            value = {"mode": value}
        if not isinstance(value, dict):
            raise ValueError(f"picture must be crop, glyph or a mapping, got {value!r}")
        value = {
            key: item.lower() if isinstance(item, str) else item
            for key, item in named_arguments(cls, value).items()
        }
        if value.get("mode") != "crop":
            return cls(**value)
        if unused := [key for key in _GLYPH_ONLY if key in value]:
            raise ValueError(f"picture: {unused[0]} is only for mode glyph: remove it")
        return cls(**{"shape": (3, 64, 64), "ink": "dark", **value})


def _is_picture_shape(shape: Any) -> bool:
    return (
        isinstance(shape, tuple | list)
        and len(shape) == 3
        and all(isinstance(size, numbers.Integral) and 1 <= int(size) <= MAX_SIDE for size in shape)
        and shape[0] in (1, 3)
    )


def infer_picture(images: Array) -> Picture | None:
    """The rule that suits these NCHW training images, or None if they are not pictures."""
    shape = images.shape[1:]
    if not len(images) or not _is_picture_shape(shape):
        return None
    count = min(len(images), max(8, _SAMPLE_PIXELS // images[0].size))
    sample = images[np.arange(count) * len(images) // count].astype(np.float32)
    low, high = sample.min(), sample.max()
    if shape[0] != 1 or not (np.isfinite([low, high]).all() and low < high):
        return Picture("crop", shape, "dark")
    grey = (sample[:, 0] - low) / (high - low)
    edge = np.concatenate([grey[:, 0], grey[:, -1], grey[:, :, 0], grey[:, :, -1]], axis=1)
    if (edge < 0.1).mean() > 0.6:
        ink = "light"
    elif (edge > 0.9).mean() > 0.6:
        ink, grey = "dark", 1 - grey
    else:
        return Picture("crop", shape, "dark")
    marks = grey > 0.4
    # Inside a stroke the ink is full, where an object on a plain backdrop has every shade.
    inside = marks[:, :-2, 1:-1] & marks[:, 2:, 1:-1] & marks[:, 1:-1, :-2] & marks[:, 1:-1, 2:]
    penned = np.count_nonzero(inside & (grey[:, 1:-1, 1:-1] > 0.75)) >= 0.75 * inside.sum()
    style = penned and _glyph_style(marks[marks.any(axis=(1, 2))])
    return Picture("glyph", shape, ink, *style) if style else Picture("crop", shape, ink)


def _glyph_style(marks: NDArray[np.bool_]) -> tuple[float, float, str] | None:
    """(box, stroke, centre), if the marks are thin strokes, all scaled and centred alike.

    Where size or position varies it may be what the classes differ in, so it must be kept.
    """
    side = min(marks.shape[1:])
    extents, by_box, by_mass = [], [], []
    for profile in (marks.sum(axis=2), marks.sum(axis=1)):
        size = profile.shape[1]
        first, end = (profile > 0).argmax(axis=1), size - (profile[:, ::-1] > 0).argmax(axis=1)
        extents.append(end - first)
        by_box.append((first + end) / 2)
        by_mass.append((profile * np.arange(size)).sum(axis=1) / profile.sum(axis=1))
    extent = np.sort(np.max(extents, axis=0))
    small, box, large = extent[np.array([1, 5, 9]) * len(extent) // 10]
    scatter = {"mass": np.std(by_mass, axis=1).max(), "box": np.std(by_box, axis=1).max()}
    centre = min(scatter, key=scatter.__getitem__)
    stroke = stroke_width(marks) / box
    alike = large - small <= 0.3 * box and scatter[centre] <= 0.05 * side
    if not (alike and box >= max(10, 0.5 * side) and stroke <= 0.22):
        return None
    return round(min(float(box / side), 1.0), 2), round(max(float(stroke), 0.01), 2), centre


def stroke_width(marks: NDArray[np.bool_]) -> float:
    """The mean width of strokes in pixels: twice their area over the length of their outline."""
    area = np.count_nonzero(marks)
    joins = np.count_nonzero(marks[..., 1:, :] & marks[..., :-1, :])
    joins += np.count_nonzero(marks[..., 1:] & marks[..., :-1])
    outline = (4 * area - 2 * joins) * np.pi / 4  # steps overstate a slanted edge
    return float(2 * area / outline)
