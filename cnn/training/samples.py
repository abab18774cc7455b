"""Samples for training: their labels, the split by class, and passes over them.

Images may be a memory map larger than memory, so nothing here copies more than a block of them.
"""

import math
import reprlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arrays import Array, as_batch

BLOCK_BYTES = 2**21


@dataclass(frozen=True)
class Samples:
    """The chosen `rows` of `images` and `targets`."""

    images: Array
    targets: Array
    rows: Array

    @classmethod
    def of(cls, images: Any, targets: Any, name: str = "images") -> "Samples":
        """All of `images` and `targets`, checked."""
        images, targets = as_batch(images, name), np.asarray(targets)
        if images.ndim < 2 or images.size == 0:
            raise ValueError(f"{name} has shape {images.shape}: pass one or more, as (N, C, H, W)")
        if targets.shape[:1] != images.shape[:1]:
            count = len(targets) if targets.ndim else "no"
            raise ValueError(f"{name} has {len(images)} images but {count} labels: give one each")
        return cls(images, targets, np.arange(len(images)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> Array:
        return np.asarray(self.targets[self.rows])

    def split(self, share: float, seed: int, by_class: bool) -> "tuple[Samples, Samples | None]":
        """Training samples and the `share` held out: of each class, and never the whole of one."""
        if not share:
            return self, None
        groups = self.labels if by_class else np.zeros(len(self), np.intp)
        counts = np.bincount(groups)
        quota = np.minimum(np.maximum(np.rint(share * counts), 1), counts - 1)
        shuffled = np.random.default_rng([seed, 0]).permutation(len(self))
        keys = groups[shuffled].astype(np.min_scalar_type(len(counts)))  # narrow keys sort fast
        order = shuffled[np.argsort(keys, kind="stable")]
        held = np.empty(len(self), bool)
        held[order] = np.arange(len(self)) < np.repeat(np.cumsum(counts) - counts + quota, counts)
        if not held.any():
            raise ValueError(
                "no class has a second sample to validate on: add some, or set validation to 0"
            )
        training, validation = (
            Samples(self.images, self.targets, self.rows[chosen]) for chosen in (~held, held)
        )
        return training, validation


def block_rows(*arrays: Array) -> int:
    """How many rows of `arrays` make a block."""
    return max(1, BLOCK_BYTES // max(1, sum(array[:1].nbytes for array in arrays)))


def blocks(array: Array) -> Iterator[Array]:
    size = block_rows(array)
    return (array[start : start + size] for start in range(0, len(array), size))


def value_range(images: Array, name: str = "images") -> tuple[float, float]:
    """The least and greatest value of `images` as the network sees them."""
    if images.dtype == np.uint8:
        return 0.0, 1.0
    bounds = np.array([(block.min(), block.max()) for block in blocks(images)], np.float64)
    if not np.isfinite(bounds).all():
        raise ValueError(f"the {name} hold NaN or infinite values: remove or fill them")
    return float(bounds.min()), float(bounds.max())


def fingerprint(*arrays: Array) -> int:
    """A checksum that tells changed data from the same data, at about the speed of memory.

    CRC alone would take a twentieth of a quick run, so it is fed one weighted sum per 8 KB.
    """
    weights = np.random.PCG64(0).random_raw(1024) | np.uint64(1)
    crc = 0
    for array in arrays:
        crc = zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), crc)
        for block in blocks(array):
            data = np.ascontiguousarray(block).reshape(-1).view(np.uint8)
            end = len(data) - len(data) % weights.nbytes
            sums = data[:end].view(np.uint64).reshape(-1, len(weights)) @ weights
            crc = zlib.crc32(sums.tobytes() + data[end:].tobytes(), crc)
    return crc


def find_classes(labels: Array, outputs: int, known: Sequence[Any] | None) -> list[Any]:
    """The sorted distinct `labels`, or a fuller list where they are too few for the `outputs`."""
    try:
        classes = sorted(set(_flat(labels).tolist()))
    except TypeError as error:
        raise TypeError("labels must be all numbers or all text, with none missing") from error
    if any(isinstance(label, float) and not math.isfinite(label) for label in classes):
        raise ValueError("the labels hold NaN or infinite values: remove those samples")
    if known is not None and len(known) == outputs and set(classes) <= set(known):
        return list(known)  # a trained model keeps the meaning of its outputs
    if len(classes) < outputs and labels.dtype.kind in "iu":
        return list(range(outputs))
    return classes


def class_indices(labels: Array, classes: Sequence[Any], are_indices: bool) -> Array:
    """Where each label stands in `classes`. With `are_indices`, integers say so themselves."""
    labels = _flat(labels)
    if are_indices and labels.dtype.kind in "iu":
        if (wrong := labels[(labels < 0) | (labels >= len(classes))]).size:
            raise ValueError(
                f"label {wrong[0]} is out of range: with {len(classes)} classes, labels are "
                f"indices from 0 to {len(classes) - 1}"
            )
        return labels.astype(np.int64, copy=False)
    index = {label: position for position, label in enumerate(classes)}
    try:
        return np.array([index[label] for label in labels.tolist()], np.int64)
    except KeyError as error:
        raise ValueError(
            f"label {error} is out of range: the classes are {reprlib.repr(list(classes))}"
        ) from None


def _flat(labels: Array) -> Array:
    if labels.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"labels have shape {labels.shape}: give one class a sample "
            "(labels.argmax(axis=1) for one-hot rows)"
        )
    return labels.reshape(-1)
