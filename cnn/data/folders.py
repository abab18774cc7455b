"""Folders of images, with a subfolder for each class."""

import os
import unicodedata
from collections.abc import Callable

import numpy as np

from cnn.core.arrays import Array
from cnn.data import names
from cnn.data.decoding import Pixels, decode, fit, fit_all, images_in, read_each, read_picture
from cnn.data.layout import allocate
from cnn.data.pictures import Picture, infer_picture
from cnn.data.stored import Samples

DEFAULT_SIZE = 64
"""Images of one size, up to this side, stay as they are. Others are resized to it."""


def holds_classes(folder: str) -> bool:
    """Whether most of the subfolders that would be the classes hold images."""
    classes = names.list_folder(_split_folders(folder)["train"])[0]
    filled = sum(any(images_in(subfolder)) for subfolder in classes)
    return filled >= 2 and 2 * filled > len(classes)


def read_folders(
    folder: str, image_size: int | None, picture: Picture | None
) -> tuple[dict[str, Samples], Picture | None]:
    """The splits by name, and the rule by which their images were read."""
    folders = _split_folders(folder)
    listed = {split: _labelled_files(path, split) for split, path in folders.items()}
    paths = [path for files in listed.values() for path in files]
    if picture:
        images = _read_all(paths, picture, _read_by_rule)
    else:
        images, picture = _read_by_default(paths, image_size, len(listed["train"]))
    splits, start = {}, 0
    for split, files in listed.items():
        if files:
            labels = np.array(list(files.values()))
            splits[split] = Samples(images[start : start + len(files)], labels, folders[split])
            start += len(files)
    return splits, picture


def resize(samples: Samples, size: int) -> Samples:
    """Resize images that came from an array, by the rule for image files."""
    channels = samples.images.shape[1]
    if samples.images.shape[2:] == (size, size):
        return samples
    if samples.images.dtype != np.uint8 or channels not in (1, 3):
        raise ValueError(
            f"image_size resizes grey or colour pixels from 0 to 255, but {samples.source} holds "
            "other values: leave it out"
        )
    return samples._replace(images=fit_all(samples.images, (channels, size, size)))


def _split_folders(folder: str) -> dict[str, str]:
    """The folder of each split, looking inside the lone folders that archives unpack into."""
    subfolders = names.list_folder(folder)[0]
    named: dict[str, list[str]] = {}
    for subfolder in subfolders:
        if (split := names.parse(os.path.basename(subfolder)).split) and any(images_in(subfolder)):
            named.setdefault(split, []).append(subfolder)
    # Beside bus/ and car/, a folder train/ that holds only images is a class.
    if "train" in named and (
        len(named) == len(subfolders) or names.list_folder(named["train"][0])[0]
    ):
        for split, paths in named.items():
            if len(paths) > 1:
                raise ValueError(f"both {' and '.join(paths)} could be the {split} set: rename one")
        return {split: _unwrap(named[split][0]) for split in sorted(named, key="train".__ne__)}
    if len(subfolders) == 1 and names.list_folder(subfolders[0])[0]:
        return _split_folders(subfolders[0])
    return {"train": folder}


def _unwrap(folder: str) -> str:
    """Archives often unpack `train/` into `train/train/`."""
    inner = os.path.join(folder, os.path.basename(folder))
    return inner if names.list_folder(folder)[0] == [inner] else folder


def _labelled_files(folder: str, split: str) -> dict[str, str]:
    """Each image's class by its path. A test folder without classes is for `predict`."""
    subfolders, _ = names.list_folder(folder)
    for subfolder in subfolders:
        _refuse_split_as_class(subfolder)
    files = {
        path: unicodedata.normalize("NFC", os.path.basename(subfolder))  # macOS splits accents off
        for subfolder in subfolders
        for path in images_in(subfolder)
    }
    if not files and (split == "train" or (split == "validation" and any(images_in(folder)))):
        raise ValueError(
            f"{folder} holds no data set: expected IDX, CSV, .npz or .npy files, or a subfolder "
            "of images for each class, such as cat/ and dog/"
        )
    return files


def _refuse_split_as_class(folder: str) -> None:
    """Taken for a class, or for part of one, a test set would be trained on."""
    name, inner = names.parse(os.path.basename(folder)), names.list_folder(folder)[0]
    is_split = name.split and (inner or name == ("", "test", None))
    holds_splits = {"train"} < {names.parse(os.path.basename(path)).split for path in inner} - {
        None
    }
    if (is_split or holds_splits) and any(images_in(folder)):
        raise ValueError(
            f"{folder} {'is named as a split' if is_split else 'holds splits'}, but stands where a "
            "class should: lay the images out as train/CLASS/ and test/CLASS/, or rename it"
        )


def _read_by_default(
    paths: list[str], image_size: int | None, training: int
) -> tuple[Array, Picture | None]:
    size = image_size or DEFAULT_SIZE
    rule = Picture("crop", (3, size, size), "dark")
    width, height = decode(paths[0], rule, paths[0]).size
    if (width, height) == (size, size) or (not image_size and max(width, height) <= size):
        as_is = Picture("crop", (3, height, width), "dark")
        try:
            images = _without_unused_colour(_read_all(paths, as_is, _read_as_is))
        except _MixedSizesError:
            pass
        else:
            return images, infer_picture(images[:training])
    images = _without_unused_colour(_read_all(paths, rule, _read_by_rule))
    return images, Picture("crop", images.shape[1:], "dark")


class _MixedSizesError(Exception):
    pass


def _read_as_is(path: str, picture: Picture) -> Pixels:
    image = decode(path, picture, path)
    if (image.height, image.width) != picture.shape[1:]:
        raise _MixedSizesError
    return fit(image, picture.shape)


def _read_by_rule(path: str, picture: Picture) -> Pixels:
    pixels = read_picture(path, picture, path)
    if pixels is None:
        raise ValueError(
            f"{path} is blank to the picture rule, which looks for one written character: "
            "remove it, or use a model for other pictures"
        )
    return pixels


def _read_all(paths: list[str], picture: Picture, read: Callable[[str, Picture], Pixels]) -> Array:
    images = allocate((len(paths), *picture.shape), np.uint8)
    for index, pixels in enumerate(read_each(lambda path: read(path, picture), paths)):
        images[index] = pixels
    return images


def _without_unused_colour(images: Array) -> Array:
    if any((image != image[0]).any() for image in images):
        return images
    grey = allocate((len(images), 1, *images.shape[2:]), np.uint8)
    grey[:] = images[:, :1]
    return grey
