"""Folders of images, with a subfolder for each class."""

import os
import unicodedata

import numpy as np

from cnn.data import names
from cnn.data.decoding import images_in, is_image
from cnn.data.image_sets import read_files
from cnn.data.samples import Found, Request


def holds_classes(folder: str) -> bool:
    """Whether most of the subfolders that would be the classes hold images."""
    classes = names.subfolders(_split_folders(folder)["train"])
    filled = sum(any(images_in(subfolder)) for subfolder in classes)
    return filled >= 2 and 2 * filled > len(classes)


def read_folders(folder: str, request: Request) -> Found:
    folders = _split_folders(folder)
    listed = {split: _labelled_files(path, split, request.notes) for split, path in folders.items()}
    if len(folders) > 1 or folders["train"] != folder:
        used = [os.path.join(path, "") for path in folders.values()]
        beside = names.list_folder(os.path.dirname(min(folders.values(), key=len)))[0]
        if rest := [p for p in beside if not any(u.startswith(os.path.join(p, "")) for u in used)]:
            request.notes.append(f"passed over: {names.some(rest, 20)}")
    splits, rule = read_files({key: list(files) for key, files in listed.items()}, folder, request)
    for split, samples in splits.items():
        labels = np.array(list(listed[split].values()))[samples.labels]
        splits[split] = samples._replace(labels=labels, source=folders[split])
    if lost := set(listed["train"].values()) - set(splits["train"].labels.tolist()):
        raise ValueError(f"no image of the class {min(lost)!r} can be read: {request.notes[-1]}")
    return Found(splits, rule)


def _split_folders(folder: str) -> dict[str, str]:
    """The folder of each split, looking inside the lone folders that archives unpack into."""
    subfolders = names.subfolders(folder)
    named: dict[str, list[str]] = {}
    for subfolder in subfolders:
        if (split := names.parse(os.path.basename(subfolder)).split) and any(images_in(subfolder)):
            named.setdefault(split, []).append(subfolder)
    # Beside bus/ and car/, a folder train/ that holds only images is a class.
    if "train" in named and (len(named) == len(subfolders) or names.subfolders(named["train"][0])):
        for split, paths in named.items():
            if len(paths) > 1:
                raise ValueError(f"both {' and '.join(paths)} could be the {split} set: rename one")
        return {split: _unwrap(named[split][0]) for split in sorted(named, key="train".__ne__)}
    if len(subfolders) == 1 and names.subfolders(subfolders[0]):
        return _split_folders(subfolders[0])
    return {"train": folder}


def _unwrap(folder: str) -> str:
    """Archives often unpack `train/` into `train/train/`."""
    inner = os.path.join(folder, os.path.basename(folder))
    return inner if names.subfolders(folder) == [inner] else folder


def _labelled_files(folder: str, split: str, notes: list[str]) -> dict[str, str]:
    """Each image's class by its path. A test folder without classes is for `predict`."""
    subfolders, loose = names.list_folder(folder)
    for subfolder in subfolders:
        _refuse_split_as_class(subfolder)
    files = {
        path: _class_of(subfolder) for subfolder in subfolders for path in images_in(subfolder)
    }
    if not files and (split == "train" or (split == "validation" and any(images_in(folder)))):
        raise ValueError(
            f"{folder} holds no data set: expected IDX, CSV, .npz or .npy files, or a subfolder "
            "of images for each class, such as cat/ and dog/, a table that names the images, or "
            "images/ and masks/"
        )
    filled = set(files.values())
    if empty := [path for path in subfolders if _class_of(path) not in filled]:
        notes.append(f"passed over, with no images: {names.some(empty, 20)}")
    if loose := list(filter(is_image, loose)):
        notes.append(f"{len(loose):,} in no class's folder, and left out: {names.some(loose)}")
    return files


def _class_of(folder: str) -> str:
    return unicodedata.normalize("NFC", os.path.basename(folder))  # macOS splits accents off


def _refuse_split_as_class(folder: str) -> None:
    """Taken for a class, or for part of one, a test set would be trained on."""
    name, inner = names.parse(os.path.basename(folder)), names.subfolders(folder)
    is_split = name.split and (inner or name == ("", "test", None))
    holds_splits = {"train"} < {names.parse(os.path.basename(path)).split for path in inner} - {
        None
    }
    if (is_split or holds_splits) and any(images_in(folder)):
        raise ValueError(
            f"{folder} {'is named as a split' if is_split else 'holds splits'}, but stands where a "
            "class should: lay the images out as train/CLASS/ and test/CLASS/, or rename it"
        )
