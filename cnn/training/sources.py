"""Where samples come from. A source gives raw inputs and targets, a block of rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from cnn.core.arrays import Array
from cnn.data import rows as blockwise
from cnn.data.copies import fingerprints
from cnn.tasks import Survey


class Block(NamedTuple):
    inputs: tuple[Array, ...]
    targets: Array

    @classmethod
    def join(cls, blocks: "list[Block]") -> "Block":
        shapes = {tuple(array.shape[1:] for array in block.arrays()) for block in blocks}
        if len(shapes) > 1:
            first, second, *_ = sorted(shapes)
            raise ValueError(
                f"the samples differ in shape, as {first} and {second}: resize or crop them alike"
            )
        *inputs, targets = map(np.concatenate, zip(*map(cls.arrays, blocks), strict=True))
        return cls((*inputs,), targets)

    def arrays(self) -> tuple[Array, ...]:
        return *self.inputs, self.targets

    def part(self, rows: Any) -> "Block":
        return Block(tuple(array[rows] for array in self.inputs), self.targets[rows])

    def hashes(self) -> Array:
        """One for each sample's inputs."""
        return joint_fingerprints(self.inputs)


def joint_fingerprints(inputs: tuple[Any, ...]) -> Array:
    parts = [fingerprints(x) * np.uint64(2 * i + 1) for i, x in enumerate(inputs)]
    return np.asarray(np.sum(parts, axis=0))


class Source(ABC):
    """`specimens` stand for each input when its rule is decided. `labels` are all the targets, if
    each is a number or a row.
    """

    specimens: tuple[Any, ...]
    labels: Array | None
    sample_bytes: int
    batch_size: int | None = None  # if it comes in batches of its own
    shuffled_by_us = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, row_lists: Iterable[Array]) -> Iterator[Block]: ...

    @abstractmethod
    def survey(self) -> Survey: ...

    @abstractmethod
    def fingerprints(self) -> Array:
        """A number for each row, which is the same for equal inputs."""

    @abstractmethod
    def identity(self, labels: Array | None) -> list[Any]:
        """Arrays that are the same in a resumed run. `labels` are ours, encoded."""

    def is_steady(self) -> bool:
        """Whether a row has the same inputs each time that it is read."""
        return True

    def will_be_split(self) -> None:  # noqa: B027
        """From now on, a row must be the same sample in every pass."""


class Arrays(Source):
    """In memory, mapped from files, or lazy as h5py's are."""

    def __init__(self, inputs: tuple[Any, ...], targets: Any, name: str) -> None:
        self.specimens = tuple(map(_sliceable, inputs))
        self.targets = _sliceable(targets)
        for array in self.specimens:
            if array.dtype.kind in "US":
                raise ValueError(f"{name} holds text: cnn.load_dataset reads files and folders")
            if len(array.shape) < 2 or not math.prod(array.shape):
                raise ValueError(
                    f"{name} has shape {array.shape}: pass one or more, as (N, C, H, W)"
                )
            if self.targets.shape[:1] != array.shape[:1]:
                count = self.targets.shape[0] if self.targets.shape else "no"
                raise ValueError(
                    f"{name} has {len(array)} images but {count} labels: give one each"
                )
        self.labels = None
        if len(self.targets.shape) <= 2:
            self.labels = self.targets = np.asarray(self.targets[:])
        self.sample_bytes = sum(map(_row_bytes, (*self.specimens, self.targets)))

    def __len__(self) -> int:
        return int(self.targets.shape[0])

    def take(self, row_lists: Iterable[Array]) -> Iterator[Block]:
        for rows in row_lists:
            yield Block(tuple(_take(x, rows) for x in self.specimens), _take(self.targets, rows))

    def survey(self) -> Survey:
        survey = Survey()
        for block in blockwise.blocks(self.targets):
            survey.add(block)
        return survey

    def fingerprints(self) -> Array:
        return joint_fingerprints(self.specimens)

    def identity(self, labels: Array | None) -> list[Any]:
        return [*self.specimens, self.targets if labels is None else labels]


def _sliceable(values: Any) -> Any:
    is_lazy = isinstance(getattr(values, "dtype", None), np.dtype) and hasattr(values, "shape")
    if isinstance(values, np.ndarray):
        values = blockwise.guarded(values)
        return np.asarray(values) if isinstance(values, np.ndarray) else values
    in_memory = hasattr(values, "__dlpack__") or hasattr(values, "iloc") or np.isscalar(values)
    return values if is_lazy and not in_memory else np.asarray(values)


def _row_bytes(array: Any) -> int:
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def _take(array: Any, rows: Array) -> Array:
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return array.take(rows, axis=0)  # the faster way, but it would copy a strided array whole
    if isinstance(array, np.ndarray | blockwise.FileRows):
        return array[rows]
    ascending, places = np.unique(rows, return_inverse=True)  # as h5py demands
    first, last = ascending[[0, -1]].tolist()
    in_one_piece = last - first + 1 == len(ascending)
    return np.asarray(array[slice(first, last + 1) if in_one_piece else ascending])[places]


def in_blocks(rows: Array, sample_bytes: int) -> list[Array]:
    size = max(1, blockwise.BLOCK_BYTES // max(1, sample_bytes))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def fingerprint(*arrays: Any) -> int:
    """A checksum that tells changed data from the same data, at about the speed of memory.

    CRC alone would take a twentieth of a quick run, so it is fed one weighted sum per 8 KB.
    """
    weights = np.random.PCG64(0).random_raw(1024) | np.uint64(1)
    crc = 0
    for array in arrays:
        crc = zlib_ng.crc32(f"{array.dtype.str}{array.shape}".encode(), crc)
        for block in blockwise.blocks(array):
            data = np.ascontiguousarray(block).reshape(-1).view(np.uint8)
            end = len(data) - len(data) % weights.nbytes
            sums = data[:end].view(np.uint64).reshape(-1, len(weights)) @ weights
            crc = zlib_ng.crc32(sums.tobytes() + data[end:].tobytes(), crc)
    return crc
