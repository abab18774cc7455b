"""`load_dataset`: telling what kind of data a path holds, and handing it to its reader."""

import errno
import os
from collections.abc import Sequence
from typing import Any

from cnn.core.arguments import TASK_NAMES, choice, whole_number
from cnn.data import names, search
from cnn.data.dataset import Dataset, Split
from cnn.data.pictures import MAX_SIDE, Picture
from cnn.data.rule import InputRule
from cnn.data.samples import Found, Request
from cnn.data.stored import read_stored
from cnn.data.targets import read_targets

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
BY_FOLDER = "folder"
"""The `target` that takes the classes from the folders, whatever tables lie beside them."""


def load_dataset(
    source: str | os.PathLike[str],
    *,
    image_size: int | None = None,
    picture: Picture | None = None,
    rule: InputRule | None = None,
    photos: Picture | None = None,
    target: str | Sequence[str] | None = None,
    task: str | None = None,
    signals: bool = False,
    keep_depth: bool = False,
) -> Dataset:
    """Read the bundled `"mnist"`, IDX, CSV, .npz or .npy files, or images with labels or masks.

    `image_size` resizes the images to squares of that side. `picture` says how to read image
    files, and `photos` how to read them if they are large. With a saved model's `rule`, everything
    is read as that model needs it; to train it further, `keep_depth` gives 16-bit and float files a
    scale of their own. `target` names a table's columns to learn, and `task` how, if their values
    leave that open. With `signals`, rows and arrays are signals, not images.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f'source must be "mnist" or a path, got {type(source).__name__}')
    if image_size is not None:
        _check_image_size(image_size, rule.picture if rule else picture)
    if task is not None:
        choice("task", task, *TASK_NAMES)
    columns = (target,) if isinstance(target, str) else tuple(target or ())
    rule = rule if rule and rule.shape else None
    signals = signals or bool(rule and len(rule.shape) == 2)
    request = Request(image_size, picture, rule, photos, columns, task, signals, keep_depth)
    if source == "mnist":
        found = read_stored(search.parts_in_folder(_bundled_mnist()), request)
    else:
        path = os.path.normpath(os.path.expanduser(source)) if source else ""
        found = _read_folder(path, request) if os.path.isdir(path) else _read_file(path, request)

    task, classes, labels = read_targets(found.splits, found.task or task, found.classes)
    shared: dict[str, Any] = {
        "rule": found.rule,
        "classes": classes,
        "task": task,
        "palette": found.palette,
    }
    made = {
        split: Split(samples.images, labels[split], samples.names, samples.groups, **shared)
        for split, samples in found.splits.items()
    }
    notes = [names.printable(note) for note in request.notes]
    held = made.get("validation")
    return Dataset(made["train"], made.get("test"), validation=held, notes=notes, **shared)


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


def _read_folder(folder: str, request: Request) -> Found:
    if request.signals:
        return _read_parts(search.parts_in_folder(folder, text=True), folder, request)
    from cnn.data import decoding, folders, label_tables, mask_folders

    may_have_masks = not request.target and request.task != "classification"
    if may_have_masks and (pairs := mask_folders.find_pairs(folder, request.notes)):
        return mask_folders.read_pairs(pairs, folder, request)
    has_classes = folders.holds_classes(folder)
    tables = [] if request.target == (BY_FOLDER,) else label_tables.find_tables(folder)
    asked = request.target or request.task not in (None, "classification")
    if tables and (asked or not has_classes or label_tables.outranks_folders(tables)):
        if has_classes and not asked:
            request.notes.append(
                f"the labels are those of {tables[0].path}; --target {BY_FOLDER} takes the "
                "folders' names instead"
            )
        return label_tables.read_label_tables(tables, request)
    if not has_classes and (parts := search.parts_in_folder(folder)):
        return _read_parts(parts, folder, request)
    if not any(decoding.images_in(folder)) and (parts := search.parts_in_folder(folder, text=True)):
        return _read_parts(parts, folder, request)
    if request.target not in ((), (BY_FOLDER,)):
        raise ValueError(f"--target names columns, but no table in {folder} names its images")
    if not has_classes and (workbooks := names.list_folder(folder, r"\.(xls[xm]?|ods)")[1]):
        raise ValueError(f"{workbooks[0]} is a workbook, which is not read: save it as CSV UTF-8")
    if may_have_masks:
        mask_folders.refuse_unpaired(folder)
    _note_passed_over(folder, set(), request)
    return folders.read_folders(folder, request)


def _read_parts(parts: search.Parts, folder: str, request: Request) -> Found:
    if not parts:
        raise ValueError(f"{folder} holds no signals: expected text tables, .npz or .npy files")
    _note_passed_over(folder, {part.path for part in parts.values()}, request)
    return read_stored(parts, request)


def _note_passed_over(folder: str, used: set[str], request: Request) -> None:
    # A file that is there both packed and unpacked has been read.
    used = {path.removesuffix(".gz").removesuffix(".xz") for path in used}
    rest = [
        path
        for path in search.data_files(folder, depth=3 if used else 1)
        if path.removesuffix(".gz").removesuffix(".xz") not in used
    ]
    if rest:
        request.notes.append(f"passed over: {names.some(rest, 20)}")


def _read_file(path: str, request: Request) -> Found:
    """The set that a file belongs to, or whose files' names start as `path` does."""
    if os.path.isfile(path):
        if not (format := search.format_of(path)):
            raise ValueError(
                f"{path} is not a data set: give an IDX, CSV, .npz or .npy file, or a folder "
                "(unpack a .zip or .tar archive first)"
            )
        if format == "csv" and not request.signals:
            from cnn.data import label_tables

            if tables := label_tables.find_tables(path):
                return label_tables.read_label_tables(tables, request)
        return read_stored(search.parts_with_file(path, format), request)
    if os.path.exists(path):
        raise ValueError(f"{path} is a pipe or a device: save the data to a file first")
    folder, name = os.path.split(path)
    family, split, role = names.parse(name)
    may_be_family = family and not (split or role) and "." not in name
    if may_be_family and os.path.isdir(folder or os.curdir):
        parts = search.parts_in_folder(folder or os.curdir, family, text=request.signals)
        if parts:
            return read_stored(parts, request)
    raise FileNotFoundError(errno.ENOENT, 'No such file or folder (give a path, or "mnist")', path)
