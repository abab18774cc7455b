"""The input rule: how any array or file becomes what a network saw in training.

An input passes through three forms. It arrives on any scale and in any layout. `raw` puts it on
the scale of the training set's own numbers, and `apply` makes of those what the network sees.
"""

import dataclasses
import math
import reprlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cnn.core.arguments import choice, flag, numbers, sample_shape
from cnn.core.arrays import Array
from cnn.data import layout, levels
from cnn.data.pictures import Picture, infer_picture, is_picture_shape
from cnn.data.rows import blocks, collect, spread_sample

_DEEP = 400  # values past this did not come from 8-bit pixels, even with overshoot
_CHECKED_VALUES = 1 << 22


@dataclass(frozen=True)
class InputRule:
    """What a network's inputs are like, decided once from its whole training set.

    The set's samples have `shape` and hold `values`: `"pixels"` (`uint8`), other `"integers"`, or
    `"reals"`, which lie within `bounds`. The network sees `(raw - offset) / scale`. A picture's
    black and white are the raw values `black` and `white`, or None if that cannot be known. These
    four hold one number, or one for each channel. `picture` says how files are fitted to the
    shape. If the training images were `resized` so, arrays of other sizes are too. If they were
    flat rows, `interleaved` says whether each pixel's colours stood together. `deep` says that
    they were `uint16`, so that 16-bit files are on their scale, however low that is. `columns`
    has the titles of a table's values, where they are not one numbered run.
    """

    shape: tuple[int, ...]
    picture: Picture | None = None
    values: str = "reals"
    bounds: tuple[float, ...] | None = None
    offset: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    black: tuple[float, ...] | None = (0.0,)
    white: tuple[float, ...] | None = (1.0,)
    resized: bool = False
    interleaved: bool | None = None
    deep: bool = False
    columns: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", sample_shape("shape", self.shape))
        choice("values", self.values, "pixels", "integers", "reals")
        flag("resized", self.resized)
        flag("deep", self.deep)
        if self.columns is not None:
            object.__setattr__(self, "columns", tuple(map(str, self.columns)))
        for name in ("bounds", "offset", "scale", "black", "white"):
            if (value := getattr(self, name)) is not None or name in ("offset", "scale"):
                object.__setattr__(self, name, value := numbers(name, value))
                if len(value) not in ((2,) if name == "bounds" else (1, *self.shape[:1])):
                    raise ValueError(f"{name} has the wrong length: {reprlib.repr(value)}")
        if min(self.scale) <= 0 or (self.black is None) != (self.white is None):
            raise ValueError("scale must be above zero, and black and white must come together")

    @classmethod
    def of(cls, images: Any, shape: tuple[int, ...] | None = None) -> "InputRule":
        """The rule of a whole training set. `shape` is a sample's, if the network fixes it."""
        if images.dtype.kind not in "buif":
            raise TypeError(f"images must be numbers, but these have type {images.dtype}")
        sample, interleaved = spread_sample(images), None
        if shape and len(shape) > 1 and sample.shape[1:] == (math.prod(shape),):
            interleaved = layout.is_interleaved(sample, shape)
        sample = layout.arrange(sample, shape and tuple(shape), interleaved)
        shape = sample.shape[1:]
        found = levels.measure(layout.arrange(part, shape, interleaved) for part in blocks(images))
        low, high = float(found.lows.min()), float(found.highs.max())
        picture, values = infer_picture(sample), "integers" if found.whole else "reals"
        ends = levels.black_and_white(found, sample) if picture else None
        if picture and picture.mode == "glyph" and not levels.span(found, ends):
            # Glyphs are redrawn from black to white, which is not how these were drawn.
            picture = Picture("stretch", picture.shape, picture.ink)
        deep = images.dtype == np.uint16
        rule = cls(shape, picture, values, (low, high), interleaved=interleaved, deep=deep)
        if images.dtype == np.uint8:
            white = ends[1] if ends else (255.0,)
            return replace(rule, values="pixels", bounds=(0, *white), scale=(255,), white=white)
        if picture or not (low > -0.05 and high < 1.05):
            rule = replace(rule, black=ends and ends[0], white=ends and ends[1])
        # Floats stay as they are, so that calling the bare network on them agrees.
        return rule if images.dtype.kind == "f" else rule.unit_scaled()

    @classmethod
    def from_format_1(cls, shape: Any, picture: Any, input_range: Any) -> "InputRule":
        """The rule of a model file that holds only a picture's config and a range, or neither."""
        picture = None if picture is None else Picture.from_config(picture)
        shape = shape or (picture.shape if picture else ())
        if picture is None and is_picture_shape(shape):
            picture = Picture("crop", shape, "dark")
        picture = picture and replace(picture, backdrop="ink", profiles=False)
        return cls(shape, picture).with_input_range(input_range)

    @classmethod
    def from_config(cls, value: Any) -> "InputRule":
        """The reverse of `to_config`."""
        if not isinstance(value, dict):
            raise ValueError(f"the input rule must be a mapping, not {reprlib.repr(value)}")
        picture = None if value.get("picture") is None else Picture.from_config(value["picture"])
        fields: dict[str, Any] = value | {"picture": picture}
        try:
            return cls(**fields)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the input rule is damaged: {error}") from None

    def to_config(self) -> dict[str, Any]:
        """A plain value for JSON."""
        fields = dataclasses.asdict(self) | {"picture": self.picture and self.picture.to_config()}
        return {key: list(item) if type(item) is tuple else item for key, item in fields.items()}

    @property
    def input_range(self) -> tuple[float, float] | None:
        """The least and the greatest value that the network saw."""
        if self.bounds is None:
            return None
        seen = (np.array(self.bounds)[:, None] - self.offset) / self.scale
        return float(seen.min()), float(seen.max())

    def with_input_range(self, bounds: tuple[float, float] | None) -> "InputRule":
        """The rule for a network that takes floats in this range, from black to white."""
        rule = InputRule(self.shape, self.picture, bounds=bounds, resized=self.resized)
        low, high = rule.bounds or (0, 1)
        if low > -0.05 and high < 1.05:
            return rule
        return replace(rule, black=(min(low, 0),), white=(high,))

    def unit_scaled(self) -> "InputRule":
        """This rule for a network that takes 0 to 1: black to white, or else the set's range."""
        low, high = self.bounds or (0, 1)
        black, white = self.black or (low,), self.white or (high,)
        spans = np.subtract(white, black)
        return replace(self, offset=black, scale=tuple(np.where(spans > 0, spans, 1).tolist()))

    def scaled_like(self, other: "InputRule") -> "InputRule":
        """This rule for a network that sees black and white as it does by the `other`."""
        unit, (gain, bias) = self.unit_scaled(), other.pixel_scaling() or ((1 / 255,), (0,))
        scale = np.divide(unit.scale, gain) / 255
        offset = unit.offset - scale * bias
        return replace(self, offset=tuple(offset.tolist()), scale=tuple(scale.tolist()))

    def has_the_units_of(self, other: "InputRule", images: Any) -> bool:
        """Whether a number means the same here as in `images`, whatever type holds it."""
        if self.white and (self.black, self.white) == (other.black, other.white):
            return True
        if not (self.bounds and other.bounds):
            return False
        low, high = self.bounds
        most = np.quantile(spread_sample(images).astype(float), [0.01, 0.99])  # without outliers
        return any(
            4 * (min(high, end) - max(low, start)) > max(high - low, end - start)
            for start, end in (other.bounds, most)
        )

    def conditioned(self) -> "InputRule":
        """`unit_scaled`, if the values are too large, small or close together to learn from."""
        low, high = self.input_range or (0, 1)
        reach = max(-low, high)
        awkward = not 0.01 < reach < _DEEP or high - low < reach / 8
        return self.unit_scaled() if awkward and self.values != "pixels" else self

    def pixel_scaling(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        """(gain, bias), such that the network sees `pixel * gain + bias` of an 8-bit file."""
        if self.black is None or self.white is None:
            return None
        gain = np.subtract(self.white, self.black) / 255 / self.scale
        bias = np.subtract(self.black, self.offset) / self.scale
        gain, bias = np.broadcast_arrays(gain, bias)
        return tuple(gain.tolist()), tuple(bias.tolist())

    def arrange(self, array: Array) -> Array:
        """A view of an array in any layout, as a batch with its channels first."""
        return layout.arrange(array, self.shape, self.interleaved)

    def apply(self, raw: Array) -> Array:
        """What the network sees of a batch of raw values: floats, or `uint8` for it to divide."""
        raw = self.arrange(np.asarray(raw))
        divisor = 255 if raw.dtype == np.uint8 else 1 if raw.dtype.kind == "f" else None
        if (self.offset, self.scale) == ((0,), (divisor,)) or (divisor == 255 and self._divides):
            return raw
        exact = np.result_type(raw.dtype, np.float32)
        seen = np.subtract(raw, _by_channel(self.offset, raw), dtype=exact)
        seen /= _by_channel(self.scale, raw)
        return np.asarray(seen, np.float32)

    def undo(self, seen: Array) -> Array:
        """The reverse of `apply`, as floats."""
        raw = seen / np.float32(255) if seen.dtype == np.uint8 else seen
        return np.asarray(raw * _by_channel(self.scale, seen) + _by_channel(self.offset, seen))

    def prepare(self, values: Any, name: str = "the input") -> Array:
        """What the network sees of anyone's array, or an error that says how to mend it."""
        array = self.arrange(np.asarray(values))
        array = self.resize(array) if self.resized else array
        if self._is_divided(array) and self.scale == (255,):
            self._check(array, name, 255)
            return array
        return self.apply(self.raw(array, name))

    def raw(self, array: Array, name: str) -> Array:
        """A channels-first batch on the scale of the training set's own numbers."""
        if array.dtype.kind not in "buif":
            raise TypeError(f"{name} has type {array.dtype}: give numbers, paths or images")
        if array.dtype == bool:
            array = array * np.uint8(255 if self.white else 1)
        if array.dtype == np.uint8 and (self.picture or self.white):  # a signal has no white
            return self._from_bytes(array, name)
        if self._is_divided(array):
            self._check(array, name, 255)
            array = np.rint(np.clip(array, 0, 1) * 255)
        else:
            self._check(array, name, 1)
        if self.values != "pixels":
            return array if array.dtype.kind == "f" else array.astype(np.float64)
        if array.size and not 0 <= array.min() <= array.max() <= 255:
            raise ValueError(f"{name} has values beyond 0 to 255, but the model takes pixels")
        return array.astype(np.uint8)

    def views(self, depth: Any) -> bool:
        """Whether it is for 8-bit pictures, so a file of this depth is what a viewer shows."""
        if depth == np.uint16:
            return not self.deep and self.white is not None and max(self.white) < _DEEP
        return self.values == "pixels" or (self._divides and self.bounds in (None, (0, 1)))

    def raw_of_files(self, values: Array, name: str) -> Array:
        """`raw`, for the values of image files."""
        if self.views(values.dtype) and (values.dtype == np.uint16 or values.max() >= 2):
            values = levels.at_depth(values, np.uint8)
        return self.raw(values, name)

    def raw_of_set(self, images: Array, name: str, *, files: bool) -> Array:
        """`raw` or `raw_of_files` for a whole split, in bounded memory."""
        convert = self.raw_of_files if files else self.raw
        sample = spread_sample(images)
        dtype = convert(sample, name).dtype
        if images.dtype == np.uint8 and self._divides:
            return images
        return collect((convert(part, name) for part in blocks(images)), images.shape, dtype)

    def file_rule(self) -> Picture:
        """`picture` at the network's shape; by default, the whole picture."""
        if not self.shape:
            raise ValueError(
                "the model's input size is unknown: build it with input_shape=(C, H, W)"
            )
        if not is_picture_shape(self.shape):
            raise ValueError(
                f"the model takes inputs of shape {self.shape}, not pictures: give it arrays"
            )
        channels, height, width = self.shape
        picture = self.picture or Picture("stretch", ink="dark")
        return replace(picture, shape=(channels, height, width))

    def resize(self, images: Array) -> Array:
        """Grey or colour NCHW images at the network's shape. Anything else stays as it is."""
        fits = images.shape[1:] == self.shape or (self.picture and self.picture.mode == "native")
        if fits or not (is_picture_shape(self.shape) and images.ndim == 4):
            return images
        from cnn.data.rendering import resize_all

        return resize_all(images, self.file_rule()) if images.shape[1] in (1, 3) else images

    def to_pixels(self, seen: Array) -> Array:
        """A batch that the network saw, as `uint8` from black to white."""
        unit, raw = self.unit_scaled(), self.undo(seen)
        shades = (raw - _by_channel(unit.offset, seen)) / _by_channel(unit.scale, seen)
        return np.asarray(np.rint(np.clip(shades, 0, 1) * 255), np.uint8)

    @property
    def _divides(self) -> bool:
        """Whether any `uint8` is right for the network as it is, since that divides it by 255."""
        few_levels = self.values != "reals" and self.white is not None and self.white[0] < 255
        if few_levels or self.white is None or self.black != self.offset:
            return False
        spans = zip(self.offset, self.white, self.scale, strict=False)
        return all(math.isclose(white - black, scale) for black, white, scale in spans)

    def _is_divided(self, array: Array) -> bool:
        """Whether these floats are pixels over 255, as the bare network takes them."""
        if self.values != "pixels" or array.dtype.kind != "f":
            return False
        return not levels.is_whole(array) or (self.white == (255,) and array.max(initial=0) <= 1)

    def _from_bytes(self, array: Array, name: str) -> Array:
        if self._divides:
            return array
        if self.black is None or self.white is None:
            raise ValueError(
                f"{name} holds 8-bit pixels, but {self._trained_on(1)}, and which of those are "
                "black and white is unknown: give floats or deep files on that scale, or train "
                "on the pixels themselves, with a Normalize layer if need be"
            )
        # Among sets of few levels, bytes that stay within them are such levels.
        has_levels = self.values != "reals" and self.black == (0,)
        if has_levels and (self.white == (255,) or array.max(initial=0) <= self.white[0] < 255):
            return array if self.values == "pixels" else array.astype(np.float32)
        black, white = _by_channel(self.black, array), _by_channel(self.white, array)
        raw: Array = (array / np.float32(255) * (white - black) + black).astype(np.float32)
        if has_levels:
            np.rint(raw, out=raw)
        return raw.astype(np.uint8) if self.values == "pixels" else raw

    def _check(self, array: Array, name: str, unit: float) -> None:
        """Refuse what is plainly on another scale. A dark image is in range, so it passes.

        One step of `array` is `unit` raw steps.
        """
        if not array.size:
            return
        sample = array[:: max(1, array.size // _CHECKED_VALUES)]
        least, most = float(sample.min()), float(sample.max())
        if not math.isfinite(least + most):
            raise ValueError(f"{name} holds NaN or infinity: mend those images or leave them out")
        if self.bounds is None:
            if array.dtype.kind != "f":
                raise TypeError(
                    f"{name} has type {array.dtype}: use .astype('uint8') for pixels from 0 to "
                    "255, or .astype('float32') for values on the scale of the training images"
                )
            return
        low, high = (bound / unit for bound in self.bounds)
        reach = max(-low, high, *(white / unit for white in self.white or ()))
        fractions = 0 <= least <= most <= 1.3 and not levels.is_whole(sample)
        if max(most, -least) > 4 * reach:
            pixels = low > -0.05 and 0.25 < high < 1.05 and least >= 0 and most <= 256
            remedy = "divide by 255, or pass uint8" if pixels else "scale it as they were"
        # Noise dips below zero too, but in a normalised image much of the background is there.
        elif low >= 0 and np.mean(sample < -0.3 * reach) > 0.25:
            remedy = "undo its normalisation, which the model does itself if needed"
        elif fractions and most > 0.9 and (high > 100 or (high > 4 and self.values != "reals")):
            remedy = f"multiply by {max(self.white):g}" if self.white else "scale it as they were"
        elif max(low - most, least - high) > max(reach / 2, 4 * (high - low)):
            remedy = "scale it as they were"
        else:
            return
        raise ValueError(
            f"{name} has values from {least:.5g} to {most:.5g}, but {self._trained_on(unit)}: "
            + remedy
        )

    def _trained_on(self, unit: float) -> str:
        low, high = (bound / unit for bound in self.bounds or (0, 1))
        return f"the model was trained on values from {low:.5g} to {high:.5g}"


def _by_channel(values: tuple[float, ...], batch: Array) -> Array:
    return np.array(values).reshape(-1, *[1] * (batch.ndim - 2))
