"""From labels as files give them to a task, its classes, and targets in their final form."""

from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.data import names
from cnn.data.layout import arrange
from cnn.data.levels import is_whole
from cnn.data.rows import blocks, collect
from cnn.data.samples import Samples

_MAX_MASK_CLASSES = 256


def read_targets(
    splits: dict[str, Samples], task: str | None, classes: list[Any] | None
) -> tuple[str, list[Any], dict[str, Array]]:
    """The task, what its outputs stand for, and each split's targets."""
    train = splits["train"]
    labels = {split: samples.labels for split, samples in splits.items()}
    for samples in splits.values():
        if samples.labels.shape[1:] != train.labels.shape[1:] and samples.labels.size != len(
            samples.labels
        ):
            raise ValueError(f"the labels of {samples.source} and {train.source} differ in shape")
    task = task or _task_of(train)
    if task == "classification":
        return task, *_as_classes(splits)
    if task == "segmentation":
        return (task, classes, labels) if classes else (task, *_as_masks(splits))
    for split, samples in splits.items():
        labels[split] = _as_numbers(samples, task)
    width = labels["train"].shape[1]
    if task == "multilabel":
        return task, classes or list(range(width)), labels
    return task, classes or [f"value {i}" if width > 1 else "value" for i in range(width)], labels


def _task_of(samples: Samples) -> str:
    labels = samples.labels
    if labels.dtype.kind in "US":
        return "classification"
    whole = all(is_whole(block) for block in blocks(labels))
    if labels.ndim > 2:
        masks = whole and _lone_channel(labels).ndim == 3
        return "segmentation" if masks else "regression"
    if labels.size == len(labels):
        if whole:
            return "classification"
        if 2 * np.count_nonzero(labels % 1) < len(labels):  # more likely slips than amounts
            _as_class_labels(samples)
    elif ((labels == 0) | (labels == 1)).all():
        return "classification" if (labels.sum(axis=1) == 1).all() else "multilabel"
    return "regression"


def _as_class_labels(samples: Samples) -> Array:
    """One whole number or name for each image, from a vector, a column or one-hot rows."""
    array = np.asarray(samples.labels)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim != 1:
        raise ValueError(
            f"{samples.source}: labels of shape {array.shape} are not one class for each image"
        )
    if array.dtype.kind in "US":
        return array.astype(str)
    with np.errstate(invalid="ignore"):
        labels = array.astype(np.int64)
    if len(wrong := np.flatnonzero(labels != array)):
        raise ValueError(
            f"{samples.source}: label {wrong[0]} is {array[wrong[0]]}, but a class is a whole "
            "number or a name: mend it, or give --task regression"
        )
    return labels


def _as_classes(splits: dict[str, Samples]) -> tuple[list[Any], dict[str, Array]]:
    labels = {split: _as_class_labels(samples) for split, samples in splits.items()}
    named = any(values.dtype.kind == "U" for values in labels.values())
    distinct = {}
    for split in labels:
        labels[split] = labels[split].astype(str) if named else labels[split]
        distinct[split] = set(labels[split].tolist())
    for split, found in distinct.items():
        if named and (unknown := found - distinct["train"]):
            raise ValueError(
                f"{splits[split].source} has a class {min(unknown)!r} that "
                f"{splits['train'].source} lacks: spell the classes alike, or add training "
                "images for it"
            )
    classes = sorted(set().union(*distinct.values()), key=names.natural_order if named else None)
    order = np.argsort(classes)
    ranked = np.array(classes)[order]
    return classes, {key: order[np.searchsorted(ranked, values)] for key, values in labels.items()}


def _lone_channel(labels: Array) -> Array:
    axes = [axis for axis in (1, 3) if labels.ndim == 4 and labels.shape[axis] == 1]
    return labels.squeeze(axes[0]) if axes else labels


def _as_masks(splits: dict[str, Samples]) -> tuple[list[Any], dict[str, Array]]:
    masks = {split: _lone_channel(samples.labels) for split, samples in splits.items()}
    values = np.empty(0, np.int64)
    for split, samples in splits.items():
        if masks[split].shape[1:] != samples.images.shape[2:] or samples.labels.dtype.kind in "US":
            raise ValueError(
                f"{samples.source}: labels of shape {samples.labels.shape} are not a mask for "
                f"each of its images, {samples.images.shape}"
            )
        for block in blocks(masks[split]):
            values = np.union1d(values, block)
            if len(values) > _MAX_MASK_CLASSES or not is_whole(block):
                raise ValueError(
                    f"{samples.source}: masks hold up to {_MAX_MASK_CLASSES} whole numbers: "
                    "give --task regression to learn them as images"
                )
    return values.astype(np.int64).tolist(), {
        split: collect((np.searchsorted(values, part) for part in blocks(m)), m.shape, np.uint8)
        for split, m in masks.items()
    }


def _as_numbers(samples: Samples, task: str) -> Array:
    labels = samples.labels
    if labels.dtype.kind in "US":
        raise ValueError(f"{samples.source}: its labels are names, which are of no use for {task}")
    labels = labels[:, None] if labels.ndim in (1, 3) else arrange(labels, None)
    for block in blocks(labels):
        usable = np.isin(block, (0, 1)) if task == "multilabel" else np.abs(block) < 1e38
        if not usable.all():
            needed = "0 or 1" if task == "multilabel" else "finite numbers"
            raise ValueError(f"{samples.source}: a label is {block[~usable][0]}: give {needed}")
    if labels.dtype == np.float32:
        return labels
    return collect(blocks(labels), labels.shape, np.float32)
