"""Arrays that may be larger than memory, read and written some rows at a time.

A memory map kills the process when its file is cut short, shows new contents without a word, and
keeps every page that it has touched. So users get maps, and we read the files behind them.
"""

import contextlib
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any, cast

import numpy as np
from numpy.typing import DTypeLike

from cnn.core.arrays import Array

BLOCK_BYTES = 1 << 21
MAX_BYTES_IN_MEMORY = 1 << 28


class DataChangedError(ValueError):
    """A data file changed while it was in use."""


class _File:
    """An open file, and what it was like when opened. A temporary one has no `path`."""

    def __init__(self, file: IO[bytes], path: str | None) -> None:
        self.descriptor, self.path = os.dup(file.fileno()), path
        self.stamp = _stamp(self.descriptor)

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone when Python exits
        close(self.descriptor)

    def check(self) -> None:
        if self.path is None:
            return
        stamps = {self.stamp, _stamp(self.descriptor)}
        with contextlib.suppress(OSError):  # a file that has only moved is still the same
            stamps.add(_stamp(self.path))
        if len(stamps) > 1:
            raise DataChangedError(
                f"{self.path} changed while it was being read: put it back, or start again"
            )

    def read_into(self, buffer: Array, offset: int) -> None:
        """Fill `buffer` as far as the file goes. `check` then tells whether it went far enough."""
        while count := os.preadv(self.descriptor, [buffer.data], offset):
            if count == len(buffer):
                return
            buffer, offset = buffer[count:], offset + count


def _stamp(file: int | str) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def map_file(file: IO[bytes], path: str | None, *arguments: Any) -> Array:
    """`np.memmap(file, *arguments)`, for which `guarded` notices changes from now on."""
    source = _File(file, path and os.path.abspath(path))
    mapped = np.memmap(file, *arguments)
    mapped.source = source  # type: ignore[attr-defined]
    return mapped


class FileRows:
    """The rows of a memory map, copied from its file."""

    def __init__(self, view: Array, file: _File, offset: int) -> None:
        self.shape, self.dtype, self.ndim, self.size = view.shape, view.dtype, view.ndim, view.size
        self._view, self._file, self._offset = view, file, offset
        self._row_bytes = _extent(view[0]) if view.ndim > 1 else view.itemsize
        self._whole: Array | None = None

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, rows: Any) -> Array:
        self._file.check()
        view, pitch = self._view, self._view.strides[0]
        result: Array
        if min(view.strides) >= 0 and _extent(view) <= MAX_BYTES_IN_MEMORY:
            if self._whole is None:
                self._whole = self._read([0], _extent(view), view.shape, pitch)
                self._whole.flags.writeable = False
            result = self._whole[rows]
        elif min(view.strides) < 0 or self._row_bytes > pitch:  # its rows lie all over the file
            result = np.array(view[rows])
        elif isinstance(rows, slice) and (run := range(len(view))[rows]) and run.step == 1:
            shape = (len(run), *view.shape[1:])
            result = self._read([run.start * pitch], _extent(view[rows]), shape, pitch)
        else:
            chosen = np.arange(len(view))[rows]
            starts, shape = (chosen.ravel() * pitch).tolist(), (chosen.size, *view.shape[1:])
            result = self._read(starts, self._row_bytes, shape, self._row_bytes)
            result = result if chosen.ndim else result[0]
        self._file.check()
        return result

    def _read(self, starts: list[int], length: int, shape: tuple[int, ...], pitch: int) -> Array:
        runs = np.empty((len(starts), length), np.uint8)
        for run, start in zip(runs, starts, strict=True):
            self._file.read_into(run, self._offset + start)
        return np.ndarray(shape, self.dtype, runs, strides=(pitch, *self._view.strides[1:]))


def _extent(view: Array) -> int:
    """The bytes from a view's first value to the end of its last."""
    steps = zip(view.shape, view.strides, strict=True)
    return int(sum((size - 1) * stride for size, stride in steps) + view.itemsize)


def guarded(array: Any) -> Any:
    """`array` itself or, if it is any view of a memory map, its `FileRows`."""
    root = array
    while isinstance(root, np.ndarray) and not isinstance(root.base, mmap.mmap):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or not (array.ndim and array.size):
        return array
    if (file := getattr(root, "source", None) or _reopened(root)) is None:
        return array
    return FileRows(array, file, root.offset + array.ctypes.data - root.ctypes.data)


def _reopened(mapped: "np.memmap[Any, Any]") -> _File | None:
    """The file behind someone else's map, unless another has taken its name."""
    with contextlib.suppress(OSError), open(mapped.filename or "", "rb") as file:
        path = str(mapped.filename)
        if cast(mmap.mmap, mapped.base).size() < mapped.offset + mapped.nbytes:
            raise DataChangedError(f"{path} has been cut short since it was opened: open it again")
        start = np.asarray(mapped).ravel("K")[: 1 << 16].tobytes()
        if os.pread(file.fileno(), len(start), mapped.offset) == start:
            return _File(file, path)
    return None


def blocks(array: Any) -> Iterator[Array]:
    """Consecutive rows of anything that can be sliced, about `BLOCK_BYTES` at a time."""
    array = guarded(array)
    step = max(1, BLOCK_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    return (np.asarray(array[start : start + step]) for start in range(0, len(array), step))


def spread_sample(array: Any, values: int = 200_000) -> Array:
    """Evenly spaced rows that hold about so many values: at least eight, or all that there are."""
    count = min(len(array), max(8, values // math.prod(array.shape[1:])))
    return np.asarray(guarded(array)[np.arange(count) * len(array) // count])


def collect(parts: Iterable[Array], shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Blocks of rows, joined. `shape[0]` is the most that may come.

    A large result is a map of a nameless temporary file.
    """
    count = 0
    if math.prod(shape) * np.dtype(dtype).itemsize <= MAX_BYTES_IN_MEMORY:
        result = np.empty(shape, dtype)
        for part in parts:
            result[count : count + len(part)] = part
            count += len(part)
        return result[:count]
    import shutil
    import tempfile

    size, folder = math.prod(shape) * np.dtype(dtype).itemsize, tempfile.gettempdir()
    if size > shutil.disk_usage(folder).free:
        raise ValueError(
            f"the decoded data needs {size / 2**30:.1f} GiB, more than is free in {folder}: "
            "set TMPDIR to a larger disk, or choose a smaller image_size"
        )
    with tempfile.TemporaryFile() as file:
        for part in parts:
            rows = np.broadcast_to(part, (len(part), *shape[1:]))
            file.write(np.ascontiguousarray(rows, dtype).data)
            count += len(part)
        file.flush()
        if not count:
            return np.empty((0, *shape[1:]), dtype)
        return map_file(file, None, dtype, "r+", 0, (count, *shape[1:]))
