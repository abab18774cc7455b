"""Finding the IDX, NumPy or CSV files that make up one data set."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from cnn.data import names
from cnn.data.idx import is_idx
from cnn.data.streams import open_data

_SEARCH_DEPTH = 3
_FORMATS = {  # of a set that is there in several formats, the first is read
    "idx": r"idx\d|[-_.]ubyte|\.idx$",
    "npy": r"\.npy$",
    "npz": r"\.npz$",
    "csv": r"\.[ct]sv$",
}


class Part(NamedTuple):
    """A file, or the array `key` in an .npz file."""

    path: str
    format: str
    key: str | None = None

    def __str__(self) -> str:
        return self.path if self.key is None else f"{self.path} (array {self.key!r})"


Parts = dict[tuple[str | None, str], Part]
"""One data set's parts by (split, role). The split is None where no name gives one."""


def format_of(path: str) -> str | None:
    """The format of a file that the user pointed at: by its name, or else by its first bytes."""
    if found := _format_by_name(path):
        return found
    with open_data(path) as stream:
        start = stream.read(6)
    if is_idx(start):
        return "idx"
    if start == b"\x93NUMPY":
        return "npy"
    return "csv" if path.lower().endswith(".txt") else None


def parts_in_file(path: str, format: str, split: str | None = None) -> Parts:
    """What a file holds, going by its name and, in an .npz file, by its arrays' names."""
    name = names.parse(os.path.basename(path))
    split = name.split or split
    if format != "npz":
        return {(split, name.role or "images"): Part(path, format)}
    from cnn.data.arrays import list_npz

    keys = list_npz(path)
    if keys == ["arr_0", "arr_1"]:
        roles = zip(("images", "labels"), keys, strict=True)
        return {(split, role): Part(path, format, key) for role, key in roles}
    parts: Parts = {}
    for key in sorted(keys, key=lambda key: "mask" not in key):  # other labels outrank masks
        inner = names.parse(key)
        if len(keys) == 1 or not inner.family:
            role = inner.role or (name.role if len(keys) == 1 else None) or "images"
            parts[inner.split or split, role] = Part(path, format, key)
    return parts


def parts_with_file(path: str, format: str) -> Parts:
    """The set that one file stands for: itself, or with its partners if it is half of a pair."""
    home = os.path.dirname(path) or os.curdir
    split = None
    if _is_wrapper(home):
        split, home = names.parse(os.path.basename(home)).split, os.path.dirname(home) or os.curdir
    parts = parts_in_file(path, format, split)
    if not parts:
        raise ValueError(
            f"{path}: cannot tell which of its arrays are the images: name them x_train and "
            "y_train, and x_test and y_test if there is a test set"
        )
    if format != "csv" and len(parts) == 1:
        family = names.parse(os.path.basename(path)).family
        [(split, _)] = parts
        for other, other_split in _data_files(home):
            if (_format_by_name(other), _family(other)) == (format, family):
                found = parts_in_file(other, format, other_split)
                parts = {k: v for k, v in found.items() if split in ("train", k[0])} | parts
    splits = {split for split, _ in parts}
    return parts if len(splits) > 1 else {(None, role): part for (_, role), part in parts.items()}


def parts_in_folder(folder: str, family: str | None = None, *, text: bool = False) -> Parts:
    """The one data set in or below `folder`; empty if there is none. `family` picks by name.

    With `text`, .txt files that name a split count as tables, as in the UCR archive.
    """
    sets: dict[tuple[str, str], Parts] = {}
    for home in _homes(folder, _SEARCH_DEPTH if family is None else 0):
        for path, split in _data_files(home):
            format, name = _format_by_name(path), _family(path)
            if text and path.lower().endswith(".txt") and names.parse(os.path.basename(path)).split:
                format = "csv"
            if format and family in (None, name) and "submission" not in name:
                key = (os.path.join(home, name), format)
                sets[key] = parts_in_file(path, format, split) | sets.get(key, {})
    ranks = {key: _rank(parts, *key) for key, parts in sets.items() if parts}
    best = [key for key in ranks if ranks[key] == min(ranks.values())]
    if len(best) > 1:
        choices = ", ".join(name for name, _ in best[:8]) + ", …" * (len(best) > 8)
        raise ValueError(f"{folder} holds {len(best)} data sets: give one of {choices}")
    if not best:
        return {}
    parts, (name, format) = sets[best[0]], best[0]
    # Names often differ only by a count, as in digits_train_100 and digits_test_10.
    for split in {"validation", "test"} - {split for split, _ in parts}:
        alike = [
            others
            for key, others in sets.items()
            if {found for found, _ in others} == {split}
            and (_without_numbers(key[0]), key[1]) == (_without_numbers(name), format)
        ]
        parts = parts | alike[0] if len(alike) == 1 else parts
    return parts


def _without_numbers(family: str) -> tuple[str, list[str]]:
    home, name = os.path.split(family)
    return home, [word for word in name.split("-") if not re.fullmatch(r"\d*k?", word)]


def data_files(folder: str, depth: int) -> Iterator[str]:
    """Every file that is named as data, in a folder and so many levels below it."""
    subfolders, files = names.list_folder(folder, r"byte|idx\d?|\.(np[yz]|[ct]sv|[gx]z)")
    yield from filter(_format_by_name, files)
    for subfolder in subfolders if depth else ():
        if os.access(subfolder, os.R_OK | os.X_OK):
            yield from data_files(subfolder, depth - 1)


def _rank(parts: Parts, name: str, format: str) -> tuple[int, ...]:
    """Lowest for what is most plainly a training set."""
    labelled = format == "csv" or any(role == "labels" for _, role in parts)
    training = any(split == "train" for split, _ in parts)
    return not training, not labelled, list(_FORMATS).index(format), name.count(os.sep)


def _format_by_name(path: str) -> str | None:
    name = re.sub(r"\.[gx]z$", "", os.path.basename(path).lower())
    if name.endswith((".part", ".crdownload", ".md5", ".sha256", ".zip", ".png", ".jpg")):
        return None
    return next((key for key in reversed(_FORMATS) if re.search(_FORMATS[key], name)), None)


def _family(path: str) -> str:
    return names.parse(os.path.basename(path)).family


def _is_wrapper(folder: str) -> bool:
    """Whether a folder only wraps part of a set: `train`, or one named as the file inside it."""
    name = names.parse(os.path.basename(folder))
    if not name.split or not name.family:
        return bool(name.split or _format_by_name(folder))
    return any(names.parse(os.path.basename(path)) == name for path in names.list_folder(folder)[1])


def _data_files(home: str) -> Iterator[tuple[str, str | None]]:
    """The files of a folder and of its wrappers, each with the split that its wrapper names."""
    subfolders, files = names.list_folder(home)
    yield from ((path, None) for path in files)
    for wrapper in filter(_is_wrapper, subfolders):
        split = names.parse(os.path.basename(wrapper)).split
        yield from ((path, split) for path in names.list_folder(wrapper)[1])


def _homes(folder: str, depth: int) -> Iterator[str]:
    yield folder
    for subfolder in names.subfolders(folder) if depth else ():
        if not _is_wrapper(subfolder) and os.access(subfolder, os.R_OK | os.X_OK):
            yield from _homes(subfolder, depth - 1)
