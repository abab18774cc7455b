"""The rule by which an image file becomes a network's input, and how to tell it from the data."""

import dataclasses
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnn.core.arrays import Array
from cnn.data.rows import spread_sample

MAX_SIDE = 4096
GLYPH_DETAIL = 640
"""A page's short side is brought down to between this and twice this many pixels."""
BACKDROPS = (255, 128, 64, 192)
"""The greys that a set's transparent files may be shown on, in order of preference."""

_CHOICES = {
    "mode": ("stretch", "crop", "glyph", "native"),
    "ink": ("dark", "light"),
    "centre": ("mass", "box"),
    "filter": ("bilinear", "bicubic"),
    "profiles": (True, False),
}
_ONLY_FOR = {"box": "glyph", "stroke": "glyph", "centre": "glyph", "crop_share": "crop"}


@dataclass(frozen=True)
class Picture:
    """How to make an image of `shape` (channels, height, width) from a picture.

    Mode `"stretch"` resizes the whole picture, with `filter`. `"crop"` resizes it to cover the
    shape and keeps the middle, or the share `crop_share` of that. `"native"` keeps its size.
    `"glyph"` finds one character and redraws it as the training set's were: its long side is the
    share `box` of the image, its strokes are the share `stroke` of that side, and the `centre` of
    its mass or box is in the middle. The defaults are MNIST's.

    `ink` says whether marks are dark on white or light on black. Transparency shows the grey level
    `backdrop`, or white; with `"ink"`, as always for glyphs, a drawing in any one colour is ink.
    `profiles` says whether embedded colour profiles are applied.
    """

    mode: str = "glyph"
    shape: tuple[int, int, int] = (1, 28, 28)
    ink: str = "light"
    box: float = 0.71
    stroke: float = 0.14
    centre: str = "mass"
    filter: str = "bilinear"
    crop_share: float = 1.0
    backdrop: int | str | None = None
    profiles: bool = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = " or ".join(map(str, choices))
                raise ValueError(f"picture: {name} must be {listed}, got {value!r}")
        for name, least in (("box", 0.01), ("stroke", 0.01), ("crop_share", 0.25)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not least <= value <= 1:
                raise ValueError(
                    f"picture: {name} must be a share from {least} to 1, got {value!r}"
                )
        is_grey = type(self.backdrop) is int and 0 <= self.backdrop <= 255
        if not is_grey and self.backdrop not in (None, "ink"):
            raise ValueError(
                f"picture: backdrop must be a grey from 0 to 255, or ink, got {self.backdrop!r}"
            )
        if not is_picture_shape(self.shape):
            raise ValueError(
                "picture: shape must be [channels, height, width], with 1 or 3 channels and "
                f"sides up to {MAX_SIDE}, got {self.shape!r}"
            )
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))

    @property
    def draft_size(self) -> tuple[int, int] | None:
        """The least size to decode a JPEG at, which is several times faster at a fraction."""
        side = max(self.shape[1:]) * (2 if self.mode == "stretch" else 4)
        return {"native": None, "glyph": (GLYPH_DETAIL, GLYPH_DETAIL)}.get(self.mode, (side, side))

    @property
    def draws_ink(self) -> bool:
        """Whether a drawing on transparency is ink, whatever its one colour."""
        return self.mode == "glyph" or self.backdrop == "ink"

    def to_config(self) -> dict[str, Any]:
        """A plain value for YAML or JSON."""
        config = {"mode": self.mode, "shape": list(self.shape), "ink": self.ink}
        for name, value in dataclasses.asdict(self).items():
            of_glyphs = _ONLY_FOR.get(name) == "glyph"
            if self.mode == "glyph" if of_glyphs else value != getattr(Picture, name):
                config.setdefault(name, value)
        return config

    @classmethod
    def from_config(cls, value: Any) -> "Picture":
        """The reverse of `to_config`. A mode's name alone stands for its defaults."""
        if isinstance(value, str):
            value = {"mode": value}
        if not isinstance(value, dict):
            raise ValueError(f"picture must be a mode such as glyph, or a mapping, got {value!r}")
        fields = [field.name for field in dataclasses.fields(cls)]
        given: dict[str, Any] = {
            str(key).lower().replace("-", "_"): item.lower() if isinstance(item, str) else item
            for key, item in value.items()
        }
        mode = given.get("mode", "glyph")
        for key in given:
            if key not in fields:
                raise ValueError(f"picture has no key {key!r}: choose from {', '.join(fields)}")
            if _ONLY_FOR.get(key, mode) != mode:
                raise ValueError(f"picture: {key} is only for mode {_ONLY_FOR[key]}: remove it")
        return cls(**given if mode == "glyph" else {"shape": (3, 64, 64), "ink": "dark", **given})


def is_picture_shape(shape: Any) -> bool:
    return (
        isinstance(shape, tuple | list)
        and len(shape) == 3
        and all(isinstance(size, numbers.Integral) and 1 <= int(size) <= MAX_SIDE for size in shape)
        and shape[0] in (1, 3)
    )


def infer_picture(images: Array) -> Picture | None:
    """The rule that suits these NCHW training images, or None if they are not pictures."""
    shape = images.shape[1:]
    if not len(images) or not is_picture_shape(shape):
        return None
    sample = spread_sample(images).astype(np.float32)
    ground = _edges(sample)
    backdrop = next((grey for grey in BACKDROPS[1:] if np.mean(ground == grey) > 0.6), None)
    whole = Picture("stretch", shape, "dark", backdrop=backdrop)
    low, high = sample.min(), sample.max()
    if shape[0] != 1 or backdrop or not (np.isfinite([low, high]).all() and low < high):
        return whole
    grey = (sample[:, 0] - low) / (high - low)
    if (_edges(grey) < 0.1).mean() > 0.6:
        whole = Picture("stretch", shape, "light", backdrop="ink")
    elif (_edges(grey) > 0.9).mean() > 0.6:
        grey = 1 - grey
    else:
        return whole
    marks = grey > 0.4
    # Inside a stroke the ink is full, where an object on a plain backdrop has every shade.
    inside = marks[:, :-2, 1:-1] & marks[:, 2:, 1:-1] & marks[:, 1:-1, :-2] & marks[:, 1:-1, 2:]
    penned = np.count_nonzero(inside & (grey[:, 1:-1, 1:-1] > 0.75)) >= 0.75 * inside.sum()
    style = penned and _glyph_style(marks[marks.any(axis=(1, 2))])
    return Picture("glyph", shape, whole.ink, *style) if style else whole


def _edges(images: Array) -> Array:
    sides = images[..., 0, :], images[..., -1, :], images[..., 0], images[..., -1]
    return np.concatenate(sides, axis=-1)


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
