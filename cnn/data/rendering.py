"""From a decoded picture to an array, by a `Picture` rule."""

import numpy as np
from PIL import Image, ImageOps

from cnn.core.arrays import Array
from cnn.data import glyphs
from cnn.data.pictures import Picture
from cnn.data.rows import blocks, collect

_SAME_SHADE = 24  # grey levels within which two shades cannot be told apart at a glance


def depth_of(image: Image.Image) -> type[np.generic]:
    """The type that holds an image's values."""
    if image.mode.startswith("I;16"):
        return np.uint16
    return np.float32 if image.mode in ("I", "F") else np.uint8


def as_array(image: Image.Image) -> Array:
    """The CHW values of an opaque image."""
    values = np.asarray(image, depth_of(image))
    return values[None] if values.ndim == 2 else values.transpose(2, 0, 1)


def as_pillow(pixels: Array) -> Image.Image:
    """A grey or colour CHW image."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def render(image: Image.Image, picture: Picture) -> Array | None:
    """The CHW values that the rule makes of an image, or None for a page with no glyph on it."""
    if depth_of(image) != np.uint8:
        values = as_array(image)
        if picture.mode != "glyph":
            return _fit_planes(values, picture)
        # Finding a glyph evens out the light in any case.
        image = as_pillow(np.rint(values.clip(0) * (255 / (values.max() or 1))).astype(np.uint8))
    image = _opaque(image, picture) if image.mode == "RGBA" else image
    if picture.mode == "glyph":
        return glyphs.redraw(image.convert("L"), picture)
    return _fit_pixels(image, picture)


def resize_all(images: Array, picture: Picture) -> Array:
    """Grey or colour NCHW images at the rule's shape, as their files would be."""

    def fit(values: Array) -> Array:
        if values.dtype == np.uint8:
            return _fit_pixels(as_pillow(values), picture)
        return _fit_planes(values, picture)

    resized = (fit(values)[None] for block in blocks(images) for values in block)
    return collect(resized, (len(images), *picture.shape), images.dtype)


def _fit_pixels(image: Image.Image, picture: Picture) -> Array:
    image = _fit(image, picture)
    if picture.shape[0] == 1 and image.mode != "L":
        image = image.convert("L")
    return _with_channels(as_array(image), picture)


def _fit_planes(values: Array, picture: Picture) -> Array:
    """Deep values are resized as floats, and keep their type and their scale."""
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in values]
    fitted = np.stack([np.asarray(_fit(plane, picture)) for plane in planes])
    if len(fitted) > picture.shape[0]:
        fitted = np.tensordot(np.array([[0.299, 0.587, 0.114]], np.float32), fitted, 1)
    if values.dtype.kind != "f":
        fitted = np.clip(np.rint(fitted), values.min(), values.max())
    return _with_channels(fitted.astype(values.dtype), picture)


def _with_channels(values: Array, picture: Picture) -> Array:
    return values if len(values) == picture.shape[0] else values.repeat(3, axis=0)


def _fit(image: Image.Image, picture: Picture) -> Image.Image:
    size, method = (picture.shape[2], picture.shape[1]), Image.Resampling[picture.filter.upper()]
    if picture.mode == "native" or (image.size == size and picture.crop_share == 1):
        return image
    if picture.mode != "crop":
        return image.resize(size, method)
    if picture.crop_share == 1:
        return ImageOps.fit(image, size, method)
    # As ImageNet's networks are scored: resize to whole pixels, then cut on whole pixels.
    zoom = np.max(np.floor(np.divide(size, picture.crop_share)) / image.size)
    resized = np.floor(np.multiply(image.size, zoom) + 1e-6)
    corner = np.rint((resized - size) / 2)
    box = np.array([corner, corner + size]) * image.size / resized
    return image.resize(size, method, tuple(box.ravel().tolist()))


def shades(image: Image.Image) -> Array | None:
    """How many solid pixels have each level, for red, green and blue; None if all are solid."""
    alpha = image.getchannel("A")
    opacity = np.asarray(alpha)
    if opacity.min() >= (most := int(opacity.max())) / 2:
        return None
    solid = alpha.point(lambda value: 255 * (value > most // 2))
    return np.reshape(image.histogram(solid), (4, 256))[:3]


def share_hidden(counts: Array, backdrop: int) -> float:
    """At most how much of a drawing with these `shades` would not show on a grey."""
    near = np.abs(np.arange(256) - backdrop) <= _SAME_SHADE
    return float(counts[:, near].sum(axis=1).min() / counts[0].sum())


def _opaque(image: Image.Image, picture: Picture) -> Image.Image:
    alpha = image.getchannel("A")
    if picture.draws_ink and (counts := shades(image)) is not None:
        used = [np.flatnonzero(band) for band in counts]
        one_colour = all(np.ptp(levels) <= _SAME_SHADE for levels in used)
        # A colour model keeps a drawing's hue, which may be what tells its classes apart.
        keeps_hue = picture.shape[0] == 3 and np.ptp([levels[0] for levels in used]) > _SAME_SHADE
        if one_colour and not keeps_hue:
            return alpha if picture.ink == "light" else ImageOps.invert(alpha)
    grey = picture.backdrop if isinstance(picture.backdrop, int) else 255
    paper = Image.new("RGB", image.size, (grey, grey, grey))
    paper.paste(image, mask=alpha)
    return paper
