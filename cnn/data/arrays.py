"""NumPy's files: `.npy`, which is memory-mapped, and `.npz`. No pickle is ever read."""

import contextlib
import io
import math
import os
import tokenize
import zipfile
from collections.abc import Iterator
from typing import Any, Literal, cast

import numpy as np
from numpy.lib import format as npy

from cnn.core.arrays import Array
from cnn.data.rows import map_file
from cnn.data.streams import blaming, cut_short, open_data, read_array, refuse_web_page


def read_npy(path: str) -> Array:
    """The array in a `.npy` file: a read-only memory map, unless the file is compressed."""
    file_size = os.path.getsize(path)
    with open_data(path) as stream:
        if not isinstance(stream, io.BufferedReader):
            return _read(stream, file_size)
        shape, order, dtype = _read_header(stream)
        size, offset = math.prod(shape) * dtype.itemsize, stream.tell()
        if size > file_size - offset:
            raise cut_short(shape, size, file_size - offset)
        if file_size - offset > size:
            raise ValueError(
                f"more data follows the array of shape {shape}: save one array to each .npy "
                "file, or several with numpy.savez"
            )
        return map_file(stream, path, dtype, "r", offset, shape, order)


def list_npz(path: str) -> list[str]:
    """The names of the arrays in a `.npz` file."""
    with _open_npz(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(path: str, name: str) -> Array:
    with _open_npz(path) as archive, archive.open(name + ".npy") as stream:
        try:
            return _read(cast(io.BufferedIOBase, stream), os.path.getsize(path))
        except ValueError as error:
            raise ValueError(f"array {name!r}: {error}") from None


@contextlib.contextmanager
def _open_npz(path: str) -> Iterator[zipfile.ZipFile]:
    with open(path, "rb") as file, blaming(path):
        refuse_web_page(file.read(512))
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        # zipfile also reports damage as an unsupported feature, a password or a failed seek.
        except (zipfile.BadZipFile, RuntimeError, OSError) as error:
            raise ValueError(
                f"the .npz archive is cut short or damaged ({error}): download or save it again"
            ) from None


def _read(stream: io.BufferedIOBase, file_size: int) -> Array:
    shape, order, dtype = _read_header(stream)
    return read_array(stream, shape, dtype, file_size).reshape(-1).reshape(shape, order=order)


def _read_header(
    stream: io.BufferedIOBase,
) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype[Any]]:
    try:
        major, _ = npy.read_magic(stream)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = read(stream)
        if any(type(size) is not int or not 0 <= size < 1 << 48 for size in shape):
            raise ValueError(f"impossible shape {shape}")
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        cause = str(error).partition("\n")[0][:100]
        raise ValueError(f"the .npy header is damaged ({cause}): save the file again") from None
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are never read: "
            "save numbers, or names with .astype(str)"
        )
    if dtype.kind not in "buifUS" or not dtype.itemsize:
        raise ValueError(f"it holds values of type {dtype}: save numbers, or names as text")
    return shape, "F" if fortran else "C", dtype
