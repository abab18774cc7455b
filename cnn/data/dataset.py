"""`load_dataset` and what it returns."""

import errno
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arguments import whole_number
from cnn.core.arrays import Array
from cnn.data import names, search
from cnn.data.pictures import MAX_SIDE, Picture, infer_picture
from cnn.data.stored import Samples, read_splits

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


@dataclass(frozen=True, eq=False)
class Split:
    """NCHW images (`uint8` for pixels), and each one's index into the data set's classes."""

    images: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({self.images.dtype} images of shape {self.images.shape})"


@dataclass(frozen=True, eq=False)
class Dataset:
    """`picture` is the rule that turns an image file into an image like these."""

    train: Split
    test: Split | None
    classes: list[Any]
    validation: Split | None = None
    picture: Picture | None = None


def load_dataset(
    source: str | os.PathLike[str],
    *,
    image_size: int | None = None,
    picture: Picture | None = None,
) -> Dataset:
    """Read the bundled `"mnist"`, or IDX, CSV, .npz or .npy files, or folders of images.

    `image_size` resizes the images to squares of that side. `picture` reads image files by a
    saved model's rule.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f'source must be "mnist" or a path, got {type(source).__name__}')
    if image_size is not None:
        _check_image_size(image_size, picture)
    if source == "mnist":
        parts = search.parts_in_folder(_bundled_mnist())
    else:
        path = os.path.normpath(os.path.expanduser(source)) if source else ""
        if os.path.isdir(path):
            from cnn.data import folders

            parts = {} if folders.holds_classes(path) else search.parts_in_folder(path)
            if not parts:
                return _dataset(*folders.read_folders(path, image_size, picture))
        else:
            parts = _parts_named(path)
    splits = read_splits(parts)
    if image_size is not None:
        from cnn.data.folders import resize

        splits = {name: resize(samples, image_size) for name, samples in splits.items()}
    return _dataset(splits, infer_picture(splits["train"].images))


def _check_image_size(image_size: int, picture: Picture | None) -> None:
    whole_number("image_size", image_size, 1, MAX_SIDE)
    if picture and picture.shape[1:] != (image_size, image_size):
        raise ValueError(
            f"image_size is {image_size}, but the picture rule of the model or config makes "
            f"{picture.shape[1]}×{picture.shape[2]} images: leave one of the two out"
        )


def _bundled_mnist() -> str:
    for parent in (_PACKAGE, os.path.dirname(_PACKAGE)):  # installed, or in a clone
        folder = os.path.join(parent, "mnist")
        if os.path.exists(os.path.join(folder, "train-images-idx3-ubyte.gz")):
            return folder
    raise FileNotFoundError(errno.ENOENT, "the bundled MNIST is missing: reinstall cnn", folder)


def _parts_named(path: str) -> search.Parts:
    """The set that a file belongs to, or whose files' names start as `path` does."""
    if os.path.isfile(path):
        if format := search.format_of(path):
            return search.parts_with_file(path, format)
        raise ValueError(
            f"{path} is not a data set: give an IDX, CSV, .npz or .npy file, or a folder "
            "(unpack a .zip or .tar archive first)"
        )
    if os.path.exists(path):
        raise ValueError(f"{path} is a pipe or a device: save the data to a file first")
    folder, name = os.path.split(path)
    family, split, role = names.parse(name)
    may_be_family = family and not (split or role) and "." not in name
    if may_be_family and os.path.isdir(folder or os.curdir):
        parts = search.parts_in_folder(folder or os.curdir, family)
        if parts:
            return parts
    raise FileNotFoundError(errno.ENOENT, 'No such file or folder (give a path, or "mnist")', path)


def _dataset(splits: dict[str, Samples], picture: Picture | None) -> Dataset:
    train = splits["train"]
    for other in splits.values():
        _check_alike(train, other)
    if any(samples.labels.dtype.kind == "U" for samples in splits.values()):
        splits = {key: s._replace(labels=s.labels.astype(str)) for key, s in splits.items()}
    distinct = set().union(*(samples.labels.tolist() for samples in splits.values()))
    named = splits["train"].labels.dtype.kind == "U"
    classes = sorted(distinct, key=names.natural_order if named else None)
    order = np.argsort(classes)
    made = {
        key: Split(s.images, order[np.searchsorted(np.array(classes)[order], s.labels)])
        for key, s in splits.items()
    }
    return Dataset(made["train"], made.get("test"), classes, made.get("validation"), picture)


def _check_alike(train: Samples, other: Samples) -> None:
    if other.images.shape[1:] != train.images.shape[1:]:
        raise ValueError(
            f"the images of {other.source} have shape {other.images.shape[1:]}, but those of "
            f"{train.source} have {train.images.shape[1:]}: they are not one data set"
        )
    if (train.images.dtype == np.uint8) != (other.images.dtype == np.uint8):
        pixels, floats = (train, other) if train.images.dtype == np.uint8 else (other, train)
        if floats.images.max() > 2:
            raise ValueError(
                f"{pixels.source} holds pixels, which are divided by 255, but {floats.source} "
                f"holds other numbers, up to {floats.images.max():g}: save both in the same way"
            )
    if train.labels.dtype.kind == "U":
        known = set(train.labels.tolist())
        if unknown := sorted(set(other.labels.astype(str).tolist()) - known):
            raise ValueError(
                f"{other.source} has a class {unknown[0]!r} that {train.source} lacks: "
                "spell the classes alike, or add training images for it"
            )
