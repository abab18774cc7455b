"""Image files as a viewer shows them: upright, and in sRGB."""

import contextlib
import functools
import io
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cnn.data import names, progress
from cnn.data.pictures import Picture
from cnn.data.rendering import depth_of
from cnn.data.streams import refuse_web_page

Source = str | bytes | Image.Image
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Pillow only recognises these, or would start Ghostscript for them.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF", "WMF"}
_HEIC = (".heic", ".heif")
_NEED_CONVERTING = (".avif", ".jxl", ".svg", ".dng", ".cr2", ".nef", ".arw")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WORTH_A_THREAD = 0.0006  # seconds for one image


class UnreadableError(ValueError):
    """One image cannot be used. The message names it, and the cause."""


@functools.cache
def _formats() -> tuple[list[str], tuple[str, ...]]:
    """The formats that are read, and the suffixes that mark a file as meant to be an image."""
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    suffixes = [s for s, name in Image.registered_extensions().items() if name not in _NOT_PICTURES]
    formats = [name for name in Image.ID if name not in _NOT_PICTURES]
    formats.sort(key=lambda name: name not in ("JPEG", "PNG"))  # they are tried in turn
    return formats, (*suffixes, *_HEIC, *_NEED_CONVERTING)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_formats()[1])


def is_image(path: str) -> bool:
    """Whether a file is meant to be an image, by its suffix or else by its contents."""
    if has_image_suffix(path):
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


def read_each(
    read: Callable[[_Item], _Result], items: Sequence[_Item], at_once: int
) -> Generator[_Result | UnreadableError, None, None]:
    """`map` on a few threads, with a progress bar on stderr once it has taken a second."""

    def read_some(some: Sequence[_Item]) -> list[_Result | UnreadableError]:
        results: list[_Result | UnreadableError] = []
        for item in some:
            try:
                results.append(read(item))
            except UnreadableError as error:
                results.append(UnreadableError(str(error)))  # without the frames that it holds
        return results

    _formats()
    yield from read_some(items[:1])
    if len(items) <= 1:
        return
    # The first item may have paid for imports, so the second is timed. Tiny images are all Python,
    # which threads only slow down.
    began = time.thread_time()
    second = read_some(items[1:2])
    threaded = time.thread_time() - began > _WORTH_A_THREAD
    yield from second
    workers = min(4, os.cpu_count() or 1)  # each holds a whole decoded photo
    every = 0.1 if sys.stderr and sys.stderr.isatty() else 10
    with (
        ThreadPoolExecutor(workers) as pool,
        progress.bar(
            desc="reading images", initial=2, total=len(items), unit="", delay=1, mininterval=every
        ) as bar,
    ):
        for start in range(2, len(items), at_once):
            part = items[start : start + at_once]
            step = min(max(1, len(part) // (2 * workers)), 8)  # Ctrl-C waits for this many
            shares = [part[first : first + step] for first in range(0, len(part), step)]
            for results in (pool.map if threaded else map)(read_some, shares):
                bar.update(len(results))
                yield from results


@contextlib.contextmanager
def opened(source: Source, name: str) -> Iterator[Image.Image]:
    """An image whose header has been read. Whatever goes wrong with it is an `UnreadableError`."""
    with contextlib.ExitStack() as stack:
        file: io.BufferedIOBase | None = None
        try:
            if not isinstance(source, Image.Image):
                file = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
                source = Image.open(stack.enter_context(file), formats=_formats()[0])  # type: ignore[arg-type]
            yield source
        except (MemoryError, UnreadableError):
            raise
        except Exception as error:  # Pillow's many decoders fail in as many ways
            raise UnreadableError(names.printable(f"{name}: {_cause(error, file, name)}")) from None


def decode(source: Source, picture: Picture, name: str) -> tuple[Image.Image, tuple[int, int]]:
    """An image in mode L, RGB or RGBA, or a deep grey one; and its file's height and width.

    It may be smaller than its file, as far as `picture` allows. `name` is what an error calls it.
    """
    with opened(source, name) as image:
        width, height = image.size
        if image is not source:
            image.draft(None, picture.draft_size)
        profile = picture.profiles and image.info.get("icc_profile")
        image = upright(image)
        if (image.width > image.height) != (width > height):
            width, height = height, width
        if depth_of(image) != np.uint8:
            return _deep(image), (height, width)
        return _in_srgb(image, profile or None), (height, width)


def upright(image: Image.Image) -> Image.Image:
    """The loaded image, turned as its EXIF data says. Nothing else in that data matters."""
    image.load()
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    turn = None
    with contextlib.suppress(Exception):
        turn = _UPRIGHT.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    return image if turn is None else image.transpose(turn)


def _deep(image: Image.Image) -> Image.Image:
    """Fill the pixels that have no value: transparent ones as white, and NaN as the darkest."""
    values = np.asarray(image, depth_of(image))
    if values.dtype == np.uint16 and "transparency" in image.info:
        values = np.where(values == image.info["transparency"], np.uint16(65535), values)
    elif not (known := np.isfinite(values)).all():
        values = np.where(known, values, values[known].min() if known.any() else np.float32(0))
    return Image.fromarray(values)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    grey, alpha = image.mode in ("1", "L", "LA", "La"), None
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        alpha = image.getchannel("A")
    mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
    if profile and (transform := _transform_to_srgb(profile, mode)):
        image = transform.apply(image.convert(mode))
    mode = "RGBA" if alpha else "L" if grey else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
        if alpha:
            image.putalpha(alpha)
    return image


@functools.lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, mode: str) -> Any:
    """None where there is nothing to do, or the profile is damaged, which viewers pass over."""
    from PIL import ImageCms

    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB IEC"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def _cause(error: Exception, file: io.BufferedIOBase | None, name: str) -> str:
    if isinstance(error, Image.DecompressionBombError):
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        return f"the image is over the limit of {limit:,} pixels: save it smaller"
    if isinstance(error, OSError) and error.strerror and not file:
        return f"the file cannot be opened ({error.strerror})"
    if not (file and isinstance(error, UnidentifiedImageError)):
        return f"the image is cut short or damaged ({error}): replace or remove it"
    suffix = os.path.splitext(name)[1].lower()
    if suffix in _HEIC and "HEIF" not in _formats()[0]:
        return 'HEIC needs pillow-heif: run pip install ".[heic]" in your clone of cnn'
    if suffix in _NEED_CONVERTING:
        return f"Pillow cannot read this {suffix} image: convert it to JPEG or PNG"
    try:
        file.seek(0)
        refuse_web_page(file.read(512))
    except ValueError as reason:
        return str(reason)
    return "this is not an image, or its header is damaged: replace or remove it"
