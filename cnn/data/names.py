"""What the names of files, folders and arrays say about their contents."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "img", "x", "features"), "images"),
    **dict.fromkeys(("labels", "label", "lbls", "y", "targets", "target"), "labels"),
}
_FORMAT_WORD = re.compile(r"idx\d*|u?byte|short|int|float|double|gz|xz|csv|tsv|txt|np[yz]|data|set")
_HELD_OUT = re.compile(r"(?<![a-z])(eval(uation)?|dev|h[eo]ld[ _-]?out|unseen)(?![a-z])")
_LITTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "thumbs.db",
    "desktop.ini",
}


class Name(NamedTuple):
    """`emnist-digits-test-labels-idx1-ubyte` is `Name("emnist-digits", "test", "labels")`."""

    family: str
    split: str | None
    role: str | None


def parse(name: str) -> Name:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"\b([xy])(train|test|val)|\b(train|test|val)([xy])\b", r"\1\3 \2\4", name)
    name = re.sub(r"\b(train|test|val)(set|data|\d{4})\b", r"\1 \2", name)
    split = role = None
    family: list[str] = []
    for word in reversed(re.findall(r"[^\W_]+", name)):
        if split is None and word in SPLITS:
            split = SPLITS[word]
        elif role is None and word in _ROLES:
            role = _ROLES[word]
        elif not _FORMAT_WORD.fullmatch(word):
            family.insert(0, word)
    if role is None and "idx1" in name:
        role = "labels"
    elif role is None and family in (["mask"], ["masks"]) and not re.search(r"\.[ct]sv", name):
        role, family = "labels", []
    return Name("-".join(family), split, role)


def is_held_out(path: str, root: str) -> bool:
    """Whether a word of it, below `root`, says so, without saying for which split."""
    return bool(_HELD_OUT.search(path.removeprefix(root).lower()))


def note_on_held_out(paths: Sequence[str]) -> str:
    return (
        f"{len(paths):,} seem held out, and are left out (call their table or folder val or test "
        f"to use them): {some(paths)}"
    )


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that ignores case and puts `class2` before `class10`."""
    parts = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def list_folder(folder: str, suffix: str = "") -> tuple[list[str], list[str]]:
    """The paths of its subfolders and its files, in natural order, without hidden litter.

    With `suffix`, a pattern, only the files that end so are listed: sorting is most of the cost.
    """
    wanted = re.compile(f"(?i)({suffix})$").search
    with os.scandir(folder) as scan:
        entries = [e for e in scan if e.name[0] != "." and e.name.lower() not in _LITTER]
    if suffix:
        entries = [entry for entry in entries if entry.is_dir() or wanted(entry.name)]
    entries.sort(key=lambda entry: natural_order(entry.name))
    return (
        [entry.path for entry in entries if entry.is_dir() and not _leads_back(entry)],
        [entry.path for entry in entries if entry.is_file() or not os.path.exists(entry)],
    )


def subfolders(folder: str) -> list[str]:
    return list_folder(folder, "/")[0]


def _leads_back(entry: os.DirEntry[str]) -> bool:
    """Whether this is a link to a folder that the path has already passed through."""
    path = os.path.abspath(entry)
    while entry.is_symlink() and path != (path := os.path.dirname(path)):
        if os.path.samefile(path, entry):
            return True
    return False


def printable(text: str) -> str:
    """A name as one line of plain text, which cannot command a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some(names: Sequence[str], most: int = 5) -> str:
    """The first few of many names, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
