"""A data set as `load_dataset` returns it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.data import names
from cnn.data.copies import fingerprints
from cnn.data.pictures import Picture
from cnn.data.rule import InputRule


@dataclass(frozen=True, eq=False)
class Split:
    """Images in their own values (`uint8` for pixels), channels first, and their targets.

    `names` are the files that they came from. Tiles of one picture share a number in `groups`.
    The rest is as in its `Dataset`, so that a split can be trained on or evaluated alone.
    """

    images: Array
    labels: Array
    names: list[str] | None = None
    groups: Array | None = None
    rule: InputRule | None = None
    classes: list[Any] | None = None
    task: str | None = None
    palette: list[str] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({self.images.dtype} images of shape {self.images.shape})"

    def name(self, index: int) -> str:
        """What to call a sample in a message."""
        return f"image {index}" if self.names is None else self.names[index]


@dataclass(frozen=True, eq=False)
class Dataset:
    """`classes` says what labels stand for: class names, table columns or the values of masks.

    `rule` turns any array or file into what a network trained on this set should see. `notes` are
    lines for the user, on what was left out.
    """

    train: Split
    test: Split | None
    classes: list[Any]
    validation: Split | None = None
    rule: InputRule | None = None
    task: str = "classification"
    palette: list[str] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def picture(self) -> Picture | None:
        return self.rule.picture if self.rule else None

    def copy_notes(self) -> list[str]:
        """A line on each split that repeats another's images, and on copies labelled unalike."""
        named = {"training": self.train, "validation": self.validation, "test": self.test}
        splits = {name: split for name, split in named.items() if split}
        keys = {name: _fingerprints(split) for name, split in splits.items()}
        notes = []
        for place, (name, split) in enumerate(splits.items()):
            firsts = _first_equal(keys[name], keys[name])
            rows = np.flatnonzero(firsts != np.arange(len(split)))
            if split.labels.ndim <= 2:
                differ = split.labels[rows] != split.labels[firsts[rows]]
                rows = rows[differ if differ.ndim == 1 else differ.any(axis=1)]
                what = f"{name} images are copies of others, but have other labels"
                notes += _list_pairs(what, split, rows, split, firsts)
            for other in list(splits)[:place]:
                firsts = _first_equal(keys[name], keys[other])
                what = f"{name} images are copies of {other} images, which flatters the score"
                notes += _list_pairs(
                    what, split, np.flatnonzero(firsts >= 0), splits[other], firsts
                )
        return [names.printable(note) for note in notes]


def _fingerprints(split: Split) -> Array:
    """A tile has its picture's, since plain tiles of different pictures are often equal."""
    prints = fingerprints(split.images)
    if split.groups is None:
        return prints
    totals = np.zeros(split.groups.max() + 1, np.uint64)
    np.add.at(totals, split.groups, prints)
    return np.asarray(totals[split.groups])


def _first_equal(keys: Array, among: Array) -> Array:
    """For each key, the index of the first that equals it `among` others, or -1."""
    if keys is among and np.diff(np.sort(keys)).all():
        return np.arange(len(keys))
    if keys is not among and not np.intersect1d(keys, among, assume_unique=True).size:
        return np.full(len(keys), -1)
    distinct, firsts = np.unique(among, return_index=True)
    places = np.searchsorted(distinct, keys) % len(distinct)
    return np.where(distinct[places] == keys, firsts[places], -1)


def _list_pairs(what: str, split: Split, rows: Array, other: Split, firsts: Array) -> list[str]:
    pairs = [f"{split.name(row)} = {other.name(firsts[row])}" for row in rows.tolist()]
    pairs = list(dict.fromkeys(pairs))
    return [f"{len(pairs):,} of the {what}: {names.some(pairs)}"] if pairs else []
