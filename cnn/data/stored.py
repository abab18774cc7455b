"""Reading the files of a data set into images and labels."""

import math
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from cnn.core.arrays import Array
from cnn.data import layout
from cnn.data.idx import read_idx
from cnn.data.levels import is_whole
from cnn.data.pictures import Picture, infer_picture
from cnn.data.rows import blocks, collect, spread_sample
from cnn.data.rule import InputRule
from cnn.data.samples import Found, Request, Samples
from cnn.data.search import Part, Parts
from cnn.data.streams import blaming

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The files of EMNIST, under the names that they are published with, are stored column by column.
_EMNIST = re.compile(
    r"emnist-(balanced|byclass|bymerge|digits|letters|mnist)-(train|test)"
    r"(\.csv|-images[-.]idx3-ubyte)(\.[gx]z)?"
)


def read_stored(parts: Parts, request: Request) -> Found:
    """The labelled splits. A competition's test images, without labels, are left out."""
    pairs = _pair_up(parts, request.notes)
    read = _concurrently(lambda split: _read_split(split, *pairs[split], request), list(pairs))
    splits = {split: samples for split, samples in zip(pairs, read, strict=True) if samples}
    request.notes.extend(
        f"passed over, with no labels: {pairs[split][0]}" for split in pairs if split not in splits
    )
    rule, rows = request.rule, splits["train"].images
    columns = rule.columns if rule else splits["train"].columns
    interleaved = rule.interleaved if rule else None
    if interleaved is None and rows.ndim == 2 and (shape := layout.flat_shape(rows.shape[1])):
        interleaved = layout.is_interleaved(rows, shape)
    for split, samples in splits.items():
        images = _in_order(samples.images, samples.columns, columns)
        images = _as_samples(images, pairs[split][0], request.signals, interleaved)
        if rule:
            images = rule.raw_of_set(rule.resize(images), samples.source, files=False)
        splits[split] = samples._replace(images=images)
    if rule:
        return Found(splits, rule)
    splits, rule = _with_rule(splits, request, interleaved)
    return Found(splits, replace(rule, columns=columns))


def _with_rule(
    splits: dict[str, Samples], request: Request, interleaved: bool | None
) -> tuple[dict[str, Samples], InputRule]:
    """The splits, made alike, and the rule of the training set."""
    splits = {split: _like(splits["train"], samples) for split, samples in splits.items()}
    images = splits["train"].images
    if request.signals:
        return splits, _standardised(images)
    if (side := request.image_size) and images.shape[2:] != (side, side):
        if images.shape[1] not in (1, 3):
            raise ValueError(f"image_size resizes only grey or colour images, not {images.shape}")
        resize = InputRule((images.shape[1], side, side), Picture("stretch", ink="dark")).resize
        rule = InputRule.of(
            images, images.shape[1:]
        ).conditioned()  # resizing would blur its levels
        splits = {key: one._replace(images=resize(one.images)) for key, one in splits.items()}
        shape = splits["train"].images.shape[1:]
        picture = infer_picture(splits["train"].images) if rule.white else rule.picture
        return splits, replace(rule, shape=shape, picture=picture, resized=True)
    rule = InputRule.of(images, images.shape[1:]).conditioned()
    return splits, replace(rule, interleaved=interleaved)


def _in_order(rows: Array, titles: Sequence[str] | None, wanted: Sequence[str] | None) -> Array:
    """A table's columns in the `wanted` order, if they have those titles."""
    if not titles or not wanted or titles == wanted or set(titles) != set(wanted):
        return rows
    places = {name: place for place, name in enumerate(titles)}
    return rows.take([places[name] for name in wanted], axis=1)


def _pair_up(parts: Parts, notes: list[str]) -> dict[str, tuple[Part, Part | None]]:
    """Each split's images and labels, the training set first."""
    splits: dict[str, tuple[Part, Part | None]] = {}
    for (split, role), part in parts.items():
        if split is None and ("train", "images") in parts:
            notes.append(f"passed over, with no split in its name: {part}")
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
    return {split: splits[split] for split in sorted(splits, key="train".__ne__)}


def read_unlabelled(part: Part, rule: InputRule) -> Array:
    """A part's samples for a model with that `rule`. They may also be one lone sample."""
    shape = rule.shape
    signals, size = len(shape) == 2, math.prod(shape)
    if part.format == "csv":
        from cnn.data.tables import read_table

        table = read_table(part.path, size if signals else "square")
        array = _in_order(table.values, table.titles, rule.columns)
    else:
        array = _read_array(part)
    if array.shape[-1:] == (size,) and array.ndim <= 2 and len(shape) == 3 and shape[0] > 1:
        with blaming(str(part)):  # flat, for the model's rule to unfold
            return layout.as_images(array.reshape(-1, 1, 1, size)).reshape(-1, size)
    if shape and array.shape in (shape, shape[1:], (*shape[1:], shape[0])):
        array = array[None]
    return _as_samples(array, part, signals, None)


def _as_samples(array: Array, part: Part, signals: bool, interleaved: bool | None) -> Array:
    with blaming(str(part)):
        samples = layout.as_signals(array) if signals else layout.as_images(array, interleaved)
    if _EMNIST.fullmatch(os.path.basename(part.path).lower()):
        return np.ascontiguousarray(samples.swapaxes(-2, -1))
    return samples


def _read_split(
    split: str, part: Part, label_part: Part | None, request: Request
) -> Samples | None:
    """The split with its images as the file holds them."""
    labels = columns = None
    if part.format == "csv":
        from cnn.data.tables import Size, read_table

        size: Size = None if request.signals else "square"
        array, labels, notes, columns = read_table(part.path, size, request.target)
        request.notes.extend(notes)
    elif request.target:
        raise ValueError(f"--target names a table's columns, but {part} is an array")
    else:
        array = _read_array(part)
    if label_part and part.format != "csv":
        labels = _read_labels(label_part)
        if labels.shape[:1] != array.shape[:1] or not array.ndim:
            counts = [f"{len(one):,}" if one.ndim else "no" for one in (array, labels)]
            raise ValueError(
                f"{part} holds {counts[0]} images but {label_part} holds {counts[1]} "
                "labels: they must come from the same split of the same data set"
            )
    if labels is not None:
        return Samples(array, labels, str(part), columns=columns)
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
    if array.ndim not in (1, 2) or not array.size:
        return array
    return np.concatenate(list(blocks(array)))  # a copy, which no change to the file can reach


def _like(train: Samples, other: Samples) -> Samples:
    """`other` in the training set's type: a few dark images can look like another kind of data."""
    images = other.images
    if images.shape[1:] != train.images.shape[1:]:
        raise ValueError(
            f"the images of {other.source} have shape {images.shape[1:]}, but those of "
            f"{train.source} have {train.images.shape[1:]}: they are not one data set"
        )
    if (train.images.dtype == np.uint8) == (images.dtype == np.uint8):
        return other
    pixels, floats = (other, train) if images.dtype == np.uint8 else (train, other)
    sample = spread_sample(floats.images)
    if sample.max() > 2 and not (floats is train and is_whole(sample)):
        raise ValueError(
            f"{pixels.source} holds pixels, which are divided by 255, but {floats.source} "
            f"holds other numbers, up to {sample.max():g}: save both in the same way"
        )
    if floats is train and sample.max() > 2:
        return other._replace(images=collect(blocks(images), images.shape, np.float32))
    rule = InputRule.of(train.images, train.images.shape[1:])
    return other._replace(images=rule.raw_of_set(images, other.source, files=False))


def _standardised(signals: Array) -> InputRule:
    """The rule that gives each channel a mean of 0 and a deviation of 1 over the whole set."""
    count = len(signals) * signals.shape[2]
    mean = sum(part.sum(axis=(0, 2), dtype=float) for part in blocks(signals)) / count
    squares = sum(np.square(part - mean[:, None]).sum(axis=(0, 2)) for part in blocks(signals))
    deviation = np.where(squares > 0, np.sqrt(squares / count), 1)
    rule = InputRule.of(signals, signals.shape[1:])
    return replace(rule, offset=tuple(mean), scale=tuple(deviation), black=None, white=None)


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
