"""What the files, folders, bytes and Pillow images given to `predict` hold."""

import errno
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image

from cnn.core.arrays import Array
from cnn.data import search
from cnn.data.decoding import Source, images_in, is_image
from cnn.data.stored import read_images


class Input(NamedTuple):
    """One picture still to be decoded, or a data file's NCHW images, with a name for messages."""

    name: str
    content: Source | Array


def expand(item: Any, name: str, shape: tuple[int, ...]) -> Iterator[Input]:
    """The inputs that an item stands for, to a model of input `shape`. A path is its own name."""
    if isinstance(item, Image.Image):
        yield Input(name, item)
    elif isinstance(item, bytes | bytearray | memoryview):
        yield Input(name, bytes(item))
    elif isinstance(item, str | os.PathLike):
        yield from _expand_path(os.path.expanduser(os.fsdecode(item)), shape)
    elif hasattr(item, "read") and isinstance(content := item.read(), bytes):
        yield Input(name, content)
    else:
        raise TypeError(
            f"{name} has type {type(item).__name__}: give an array, a path, the bytes of an "
            "image file or a Pillow image"
        )


def _expand_path(path: str, shape: tuple[int, ...]) -> Iterator[Input]:
    if os.path.isdir(path):
        if files := list(images_in(path)):
            yield from (Input(file, file) for file in files)
        else:
            yield _stored(search.parts_in_folder(path), path, shape)
    elif not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", path)
    elif not os.path.isfile(path):  # a pipe can be read only once
        with open(path, "rb") as pipe:
            yield Input(path, pipe.read())
    elif not is_image(path) and (format := search.format_of(path)):
        yield _stored(search.parts_in_file(path, format), path, shape)
    else:
        yield Input(path, path)


def _stored(parts: search.Parts, path: str, shape: tuple[int, ...]) -> Input:
    """A data set's test images, or else the only ones that it has."""
    for split in ("test", None, "train", "validation"):
        if part := parts.get((split, "images")):
            return Input(part.path, read_images(part, shape)[0])
    raise ValueError(f"{path} holds no images: give image files, or IDX, CSV, .npz or .npy images")
