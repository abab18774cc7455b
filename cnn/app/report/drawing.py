"""Samples, heat maps and masks as small Pillow images."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from cnn.core.arrays import Array
from cnn.data.rendering import as_pillow
from cnn.data.rule import InputRule

LONGEST_SIDE = 256
PLOT_SIZE = (256, 160)
MAX_LINES = 6
COLOURS = np.rint(255 * colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:, :3]).astype(np.uint8)


def sample(rule: InputRule, seen: Array) -> Image.Image:
    """An image from black to white, or a plot of a signal."""
    if seen.ndim < 3:
        return _plot(np.atleast_2d(seen).astype(np.float32))
    pixels = rule.to_pixels(seen[None])[0]
    return small(as_pillow(pixels if len(pixels) in (1, 3) else pixels[:1]))


def small(picture: Image.Image) -> Image.Image:
    picture = picture.convert("RGB")
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return picture


def shades(values: Array) -> Image.Image:
    """Channels-first values from 0 to 1."""
    values = values if len(values) == 3 else values.mean(axis=0, keepdims=True)
    return as_pillow(np.rint(255 * np.clip(values, 0, 1)).astype(np.uint8))


def heated(picture: Image.Image, heat: Array) -> Image.Image:
    """`picture` in pale grey, and in red where the `heat` is highest."""
    heat = np.atleast_2d(np.maximum(heat, 0))
    levels = np.rint(200 * heat / (heat.max() or 1)).astype(np.uint8)
    cover = Image.fromarray(levels).resize(picture.size, Image.Resampling.BICUBIC)
    pale = picture.convert("L").point(lambda level: 85 + level * 2 // 3).convert("RGB")
    return Image.composite(Image.new("RGB", picture.size, (230, 30, 0)), pale, cover)


def masked(picture: Image.Image, classes: Array) -> Image.Image:
    """`picture` under a colour for each pixel's class. Negative ones stay clear."""
    colours, cover = COLOURS[classes % len(COLOURS)], (classes >= 0) * np.uint8(120)
    parts = (Image.fromarray(part).resize(picture.size) for part in (colours, cover))
    return Image.composite(next(parts), picture, next(parts))


def colour(index: int) -> str:
    return f"#{COLOURS[index % len(COLOURS)].tobytes().hex()}"


def stretched(values: Array) -> Array:
    return np.asarray((values - values.min()) / (np.ptp(values) or 1))


def _plot(channels: Array) -> Image.Image:
    width, height = PLOT_SIZE
    picture = Image.new("RGB", PLOT_SIZE, "#f3f5f8")
    across = np.linspace(0, width - 1, channels.shape[1])
    for index, line in enumerate(stretched(channels[:MAX_LINES])):
        points = np.column_stack([across, 5 + (height - 10) * (1 - line)])
        ImageDraw.Draw(picture).line(points.ravel().tolist(), colour(index), 3)
    return picture
