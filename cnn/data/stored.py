"""Reading the files of a data set into images and labels."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from cnn.core.arrays import Array
from cnn.data.idx import read_idx
from cnn.data.layout import as_images, as_labels
from cnn.data.search import Part, Parts
from cnn.data.streams import blaming

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Samples(NamedTuple):
    """One split, with its labels as the files give them."""

    images: Array
    labels: Array
    source: str


def read_splits(parts: Parts) -> dict[str, Samples]:
    """The labelled splits by name. A competition's test images, without labels, are left out."""
    splits: dict[str, tuple[Part, Part | None]] = {}
    for (split, role), part in parts.items():
        if split is None and ("train", "images") in parts:
            continue
        if (split, "images") not in parts:
            raise ValueError(f"{part} holds labels, but the images that go with them are missing")
        if role == "images":
            splits[split or "train"] = part, parts.get((split, "labels"))
    if "train" not in splits:
        raise ValueError(
            f"there is no training set beside {next(iter(parts.values()))}: "
            "add it, or give that file's own path to read it alone"
        )
    ordered = sorted(splits, key="train".__ne__)
    results = _concurrently(lambda split: _read_split(split, *splits[split]), ordered)
    return {split: samples for split, samples in zip(ordered, results, strict=True) if samples}


def read_images(part: Part, shape: tuple[int, ...] = ()) -> tuple[Array, Array | None]:
    """A part's NCHW images, and their labels if it is a table that has them.

    An array shaped like one image of `shape` (C, H, W) is taken for that lone image.
    """
    labels = None
    if part.format == "csv":
        from cnn.data.tables import read_table

        array, labels = read_table(part.path)
    else:
        array = _read_array(part)
        if shape and array.shape in (shape, shape[1:], (*shape[1:], shape[0])):
            array = array[None]
    with blaming(str(part)):
        images = as_images(array)
    words = re.findall("[a-z]+", os.path.basename(part.path).lower())
    if part.format in ("idx", "csv") and "emnist" in words:
        images = np.ascontiguousarray(images.swapaxes(2, 3))  # EMNIST is stored column by column
    return images, labels


def _read_split(split: str, part: Part, label_part: Part | None) -> Samples | None:
    images, labels = read_images(part)
    if labels is None and label_part and part.format != "csv":
        labels = _read_labels(label_part)
        if len(labels) != len(images):
            raise ValueError(
                f"{part} holds {len(images):,} images but {label_part} holds {len(labels):,} "
                "labels: they must come from the same split of the same data set"
            )
    if labels is not None:
        return Samples(images, labels, str(part))
    if split == "test" and part.format != "idx":
        return None
    remedy = {
        "csv": "add a column named label (a table without one is for predict)",
        "idx": "put its labels beside it, named as in train-images… and train-labels…",
    }.get(part.format, "name the pair images and labels, or x_train and y_train")
    raise ValueError(f"{part} has no labels: {remedy}")


def _read_labels(part: Part) -> Array:
    array = _read_array(part)
    if part.format == "idx" and array.shape[1:] == (8,) and array.dtype == np.int32:
        array = array[:, 0]  # QMNIST's other seven columns describe the writer and the source
    with blaming(str(part)):
        return as_labels(array)


def _read_array(part: Part) -> Array:
    if part.format == "idx":
        return read_idx(part.path)
    from cnn.data.arrays import read_npy, read_npz

    return read_npy(part.path) if part.key is None else read_npz(part.path, part.key)


def _concurrently(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """`map`, with the first item on this thread and the others beside it: zlib frees the GIL.

    Unlike an executor's, these threads cost no import and do not hold up an exit on Ctrl-C.
    """
    results: dict[int, _Result] = {}
    errors: dict[int, Exception] = {}

    def run(index: int) -> None:
        try:
            results[index] = work(items[index])
        except Exception as error:
            errors[index] = error

    threads = [threading.Thread(target=run, args=(i,), daemon=True) for i in range(1, len(items))]
    for thread in threads:
        thread.start()
    run(0)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]
