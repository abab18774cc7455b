"""Image files as a viewer shows them, and as a `Picture` rule hands them to a network."""

import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from tqdm import tqdm

from cnn.data import glyphs, names
from cnn.data.layout import allocate
from cnn.data.pictures import Picture
from cnn.data.streams import refuse_web_page

Source = str | bytes | Image.Image
Pixels = NDArray[np.uint8]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_LOADING = threading.Lock()
# Pillow only recognises these, or would start Ghostscript for them.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF", "WMF"}
_NEED_CONVERTING = (".heic", ".heif", ".avif", ".jxl", ".svg", ".dng", ".cr2", ".nef", ".arw")


@functools.cache
def _formats() -> tuple[list[str], tuple[str, ...]]:
    """The formats that are read, and the suffixes that mark a file as meant to be an image."""
    suffixes = [s for s, name in Image.registered_extensions().items() if name not in _NOT_PICTURES]
    return [name for name in Image.ID if name not in _NOT_PICTURES], (*suffixes, *_NEED_CONVERTING)


def is_image(path: str) -> bool:
    """Whether a file is meant to be an image, by its suffix or else by its contents."""
    if path.lower().endswith(_formats()[1]):
        return True
    try:
        with Image.open(path, formats=("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP")):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def images_in(folder: str) -> Iterator[str]:
    """The image files in a folder and below it, in natural order."""
    subfolders, files = names.list_folder(folder)
    yield from filter(is_image, files)
    for subfolder in subfolders:
        yield from images_in(subfolder)


def read_each(read: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
    """`map` on a few threads, with a progress bar on stderr once it has taken a second."""
    workers = min(4, os.cpu_count() or 1)  # each holds a whole decoded photo
    every = 0.1 if sys.stderr and sys.stderr.isatty() else 10
    with (
        ThreadPoolExecutor(workers) as pool,
        tqdm(desc="reading images", total=len(items), unit="", delay=1, mininterval=every) as bar,
    ):
        for start in range(0, len(items), 64):
            for result in pool.map(read, items[start : start + 64]):
                bar.update()
                yield result


def read_picture(source: Source, picture: Picture, name: str) -> Pixels | None:
    """The CHW pixels that the rule makes of an image, or None for a page with no glyph on it."""
    if picture.mode == "crop":
        return fit(decode(source, picture, name), picture.shape)
    return glyphs.redraw(decode(source, picture, name).convert("L"), picture)


def fit(image: Image.Image, shape: tuple[int, int, int]) -> Pixels:
    """Resize to cover `shape`, and keep the middle."""
    channels, height, width = shape
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image.convert("L" if channels == 1 else "RGB"), np.uint8)
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def fit_all(images: Pixels, shape: tuple[int, int, int]) -> Pixels:
    """`fit` for each of some grey or colour NCHW images."""
    result = allocate((len(images), *shape), np.uint8)
    for index, pixels in enumerate(images):
        result[index] = fit(as_pillow(pixels), shape)
    return result


def as_pillow(pixels: Pixels) -> Image.Image:
    """A grey or colour CHW image."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def decode(source: Source, picture: Picture, name: str) -> Image.Image:
    """An upright, opaque image in mode L or RGB. `name` is what an error calls it."""
    with contextlib.ExitStack() as stack:
        file = None
        if isinstance(source, str | bytes):
            file = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
            stack.enter_context(file)
        try:
            if file:
                source = Image.open(file, formats=_formats()[0])
                # A JPEG decodes several times faster at a fraction of its size.
                side = glyphs.DETAIL if picture.mode == "glyph" else 4 * max(picture.shape[1:])
                source.draft(None, (side, side))
            assert isinstance(source, Image.Image)
            if not file:
                with _LOADING:  # the caller may have given one lazy image twice
                    source.load()
            if not source.width * source.height:
                raise ValueError("it has no pixels")
            return _opaque(_eight_bit(ImageOps.exif_transpose(source)), picture)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's many decoders fail in as many ways
            raise ValueError(f"{name}: {_cause(error, file, name)}") from None


def _cause(error: Exception, file: io.BufferedIOBase | None, name: str) -> str:
    if isinstance(error, Image.DecompressionBombError):
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        return f"the image is over the limit of {limit:,} pixels: save it smaller"
    if not (file and isinstance(error, UnidentifiedImageError)):
        return f"the image is cut short or damaged ({error}): replace or remove it"
    if (suffix := os.path.splitext(name)[1].lower()) in _NEED_CONVERTING:
        return f"Pillow cannot read this {suffix} image: convert it to JPEG or PNG"
    try:
        file.seek(0)
        refuse_web_page(file.read(512))
    except ValueError as reason:
        return str(reason)
    return "this is not an image, or its header is damaged: replace or remove it"


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which `convert` would clip to white."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return image
    raw = np.asarray(image)
    values = np.nan_to_num(raw.astype(np.float32), posinf=0, neginf=0)
    low, high = min(float(values.min()), 0), float(values.max())
    # 32-bit modes have no fixed white: take the first usual one that holds the values.
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((white for white in whites if high <= white * 1.05), high)
    grey = Image.fromarray(
        np.rint(np.minimum((values - low) / (white - low), 1) * 255).astype("u1")
    )
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(raw != image.info["transparency"]))
    return grey


def _opaque(image: Image.Image, picture: Picture) -> Image.Image:
    """Put a transparent image on white paper. A drawing in one colour is ink."""
    if not image.has_transparency_data:
        return image.convert("L" if image.mode in ("1", "L") else "RGB")
    image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    alpha = image.getchannel("A")
    opacity = np.asarray(alpha)
    if opacity.min() < opacity.max() / 2:
        solid = alpha.point(lambda value: 255 * (value > int(opacity.max()) // 2))
        used = [np.flatnonzero(band) for band in np.reshape(image.histogram(solid), (4, 256))[:3]]
        one_colour = all(np.ptp(levels) <= 24 for levels in used)
        # A colour model keeps a drawing's hue, which may be what tells its classes apart.
        keeps_hue = picture.shape[0] == 3 and np.ptp([levels[0] for levels in used]) > 24
        if one_colour and not keeps_hue:
            return alpha if picture.ink == "light" else ImageOps.invert(alpha)
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=alpha)
    return paper
