"""Opening data files, compressed or not, and reading arrays from them within stated limits."""

import contextlib
import io
import lzma
import math
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from zlib_ng import gzip_ng, zlib_ng  # over twice as fast as zlib

from cnn.core.arrays import Array

MAX_BYTES = 8 << 30
"""The most that one array may take in memory. Memory-mapped files have no limit."""

_CHUNK = 1 << 18


@contextlib.contextmanager
def open_data(path: str) -> Iterator[io.BufferedIOBase]:
    """Open `path`, unpacking gzip and xz whatever its suffix. Every complaint names the file."""
    with open(path, "rb") as file, blaming(path):
        start = file.peek(512)[:512]
        refuse_web_page(start)
        if start.startswith(b"\x1f\x8b"):
            with gzip_ng.GzipNGFile(fileobj=file) as stream:
                yield stream
        elif start.startswith(b"\xfd7zXZ"):
            with lzma.LZMAFile(file) as packed:
                yield packed
        else:
            yield file


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Report what is wrong with a file's contents as a ValueError that starts with its name."""
    try:
        yield
    except EOFError:
        raise ValueError(
            f"{path}: the archive is cut short at byte {os.path.getsize(path):,}: download it again"
        ) from None
    except (gzip_ng.BadGzipFile, zlib_ng.error, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path}: the archive is damaged ({error}): download it again") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def refuse_web_page(start: bytes) -> None:
    """Recognise, by its first bytes, what a failed download leaves in place of a file."""
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not start:
        raise ValueError("the file is empty: download or save it again")
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        raise ValueError("this is a web page (HTML), not data: download the file itself again")
    if text.startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer, not data: run git lfs pull")


def read_array(
    stream: io.BufferedIOBase, shape: tuple[int, ...], dtype: np.dtype[Any], file_size: int
) -> Array:
    """Read the array that a header announced, which must be all that is left of `stream`.

    Memory is taken as the data arrives, so a false header cannot claim much of it.
    """
    size = math.prod(shape) * dtype.itemsize
    if isinstance(stream, io.BufferedReader) and size > file_size - stream.tell():
        raise cut_short(shape, size, file_size - stream.tell())
    if size > MAX_BYTES:
        raise ValueError(
            f"the header claims {size:,} bytes, over the limit of {MAX_BYTES >> 30} GiB: "
            "if that is true, save the data as .npy, which is memory-mapped"
        )
    data = np.empty(min(size, 16 * file_size), np.uint8)
    filled = 0
    while filled < size:
        if filled == len(data):
            data.resize(min(size, 2 * filled + _CHUNK), refcheck=False)
        received = stream.readinto(data[filled : filled + _CHUNK].data)
        if not received:
            raise cut_short(shape, size, filled)
        filled += received
    if stream.read(1):  # reading past the end also verifies an archive's checksum
        raise ValueError(
            f"more data follows the {size:,} bytes that the header announces for shape {shape}: "
            "the file is damaged, download or save it again"
        )
    return data.view(dtype).reshape(shape)


def cut_short(shape: tuple[int, ...], claimed: int, held: int) -> ValueError:
    return ValueError(
        f"the file is cut short: its header claims {claimed:,} bytes of data for shape {shape}, "
        f"but it ends after {held:,}: download it again"
    )
