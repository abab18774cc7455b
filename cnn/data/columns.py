"""What a label table's columns ask for: a class, several labels, or numbers."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

from cnn.core.arrays import Array
from cnn.data import csvfile, names
from cnn.data.csvfile import is_missing, title
from cnn.data.samples import Request

_TRUTHS: dict[object, int] = {
    **dict.fromkeys((1, "true", "yes", "y", "x"), 1),
    **dict.fromkeys((0, -1, "false", "no", "n"), 0),
}
_REMARKS_TITLE = re.compile(r"(note|remark|comment|description|url|licen[cs]e)s?")
_CLASS_TITLE = re.compile(r"label|class|categor|digit|character|species|breed|type|kind|_id$")


class Entry(NamedTuple):
    """A row of a table: its image, its place for messages, and its cells by their titles."""

    path: str
    place: str
    cells: dict[str, str]


def read_labels(
    entries: dict[str, list[Entry]], request: Request
) -> tuple[str, list[Any] | None, dict[str, dict[str, Any]]]:
    """The task, what its outputs stand for unless they are classes, and each split's labels."""
    source, task = entries["train"][0].place.rpartition(": ")[0], request.task
    titles = _choose_columns(entries["train"], request, source)
    rows = [(split, entry, _cells(entry, titles)) for split in entries for entry in entries[split]]
    columns = list(zip(*(cells for _, _, cells in rows), strict=True))
    classes: list[Any] | None = list(titles)
    flags = task != "regression" and all(map(_is_flags, columns))
    if flags and (len(titles) > 1 or task == "multilabel"):
        # Where a column never says no, an empty cell does.
        blanks = [0 if 0 not in map(_truth, column) else None for column in columns]
        known = [
            (
                split,
                entry,
                [
                    _truth(cell) if cell else blank
                    for cell, blank in zip(cells, blanks, strict=True)
                ],
            )
            for split, entry, cells in rows
        ]
        labelled: list[tuple[str, Entry, Any]] = [row for row in known if None not in row[2]]
        counts = {sum(label) for _, _, label in labelled}
        task = task or ("classification" if counts == {1} else "multilabel")
        if task == "classification":
            if max(counts) > 1:
                raise ValueError(f"{source} gives images several labels: use --task multilabel")
            labelled = [(s, e, titles[hot.index(1)]) for s, e, hot in labelled if any(hot)]
            classes = None
    elif len(titles) == 1 and (separator := _tag_separator(columns[0], task, source)):
        task, tags = "multilabel", {(split, entry.path): set[str]() for split, entry, _ in rows}
        for split, entry, [cell] in rows:  # an image may also have a row for each of its labels
            found = unicodedata.normalize("NFC", cell).split(separator)
            tags[split, entry.path] |= {tag.strip() for tag in found} - {""}
        classes = sorted(set().union(*tags.values()), key=names.natural_order)
        labelled = [(s, e, [tag in tags[s, e.path] for tag in classes]) for s, e, _ in rows]
    else:
        numeric = any(csvfile.number(cell) is not None for cell in set(columns[0]) - {"nan"})
        rows = [row for row in rows if not any(is_missing(c) if numeric else not c for c in row[2])]
        if not rows:
            raise ValueError(f"{source}: no row has a label in {names.some(titles)}")
        values = [
            csvfile.read_column([(entry.place, cells[index]) for _, entry, cells in rows])
            for index in range(len(titles))
        ]
        task = _task_of(titles, values, task, source)
        classes = classes if task == "regression" else None
        labels = np.stack(values, axis=1) if classes else values[0]
        labelled = [(s, e, label) for (s, e, _), label in zip(rows, labels.tolist(), strict=True)]
    return task, classes, _by_split(labelled)


def _choose_columns(entries: list[Entry], request: Request, source: str) -> list[str]:
    titles = {title(text): text for text in entries[0].cells}
    if request.target:
        if unknown := [name for name in request.target if title(name) not in titles]:
            choices = names.some(list(titles.values()), 20)
            raise ValueError(f"{source} has no column {unknown[0]!r}: --target takes {choices}")
        return [titles[title(name)] for name in request.target]
    columns = {text: [entry.cells.get(text, "") for entry in entries] for text in titles.values()}
    columns = {
        text: cells
        for text, cells in columns.items()
        if any(cells) and not _REMARKS_TITLE.fullmatch(title(text))
    } or columns
    if len(columns) == 1 or all(map(_is_flags, columns.values())):
        return list(columns)
    numbers = [
        [csvfile.number(c) for c in cells if not is_missing(c)] for cells in columns.values()
    ]
    if all(2 * values.count(None) < len(values) for values in numbers):
        fractions = all(any(value and value % 1 for value in values) for values in numbers)
        if fractions or request.task == "regression":
            return list(columns)
    named = [titles[name] for name in csvfile.LABEL_TITLES if name in titles and name != "y"]
    if len(named) == 1:
        return named
    raise ValueError(
        f"{source}: cannot tell which of the columns {names.some(list(columns), 20)} to learn: "
        "name one or more with --target"
    )


def _cells(entry: Entry, titles: list[str]) -> list[str]:
    """A table without those columns, such as a competition's test set, gives no labels."""
    cells = {title(text): cell for text, cell in entry.cells.items()}
    return [cells.get(title(text), "n/a" if len(titles) > 1 else "") for text in titles]


def _truth(cell: str) -> int | None:
    return _TRUTHS.get(cell.casefold(), _TRUTHS.get(csvfile.number(cell)))


def _is_flags(cells: "list[str] | tuple[str, ...]") -> bool:
    distinct = set(cells)
    two_noes = {"0", "-1"} <= distinct
    return not two_noes and all(_truth(c) is not None or is_missing(c) for c in distinct)


def _tag_separator(cells: tuple[str, ...], task: str | None, source: str) -> str | None:
    """What parts the labels within a cell, if cells hold several."""
    if task not in (None, "multilabel"):
        return None
    distinct = {cell for cell in cells if cell}
    if task is None and all(csvfile.number(c) is not None or is_missing(c) for c in distinct):
        return None
    for separator in ";|, ":
        parted = [[tag.strip() for tag in cell.split(separator)] for cell in distinct]
        tags = [tag for cell in parted for tag in cell]
        if len(tags) == len(distinct):
            continue
        if task or (separator in ";|" and len(set(tags)) < len(tags)):
            return separator
        if len(set(tags)) < len(distinct) and len(set(map(len, parted))) > 1:
            raise ValueError(
                f"{source}: {max(distinct, key=len)!r} could be one class or several labels: "
                "give --task classification or --task multilabel"
            )
    return ";" if task else None


def _task_of(titles: list[str], columns: list[Array], task: str | None, source: str) -> str:
    texts = [text for text, values in zip(titles, columns, strict=True) if values.dtype.kind == "U"]
    if task in ("multilabel", "segmentation") or (len(titles) > 1 and task == "classification"):
        raise ValueError(f"{source}: {names.some(titles)} cannot be learnt by --task {task}")
    if texts and (task or len(titles) > 1) and task != "classification":
        raise ValueError(f"{source}: the column {texts[0]} holds names: make it the only --target")
    if task or len(titles) > 1:
        return task or "regression"
    [values], name = columns, title(titles[0])
    distinct = np.unique(values)
    repeated = len(distinct) <= max(10, len(values) // 2)
    if texts:
        if repeated:
            return "classification"
        raise ValueError(
            f"{source}: most values of {titles[0]}, such as {str(values[0])!r}, occur only once: "
            "write numbers without units, choose another --target, or give --task classification"
        )
    if (distinct % 1).any():
        return "regression"
    counted = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    neutral = name in csvfile.LABEL_TITLES or name.startswith("column ")
    if len(distinct) <= 2 or (repeated and (_CLASS_TITLE.search(name) or (counted and neutral))):
        return "classification"
    if len(distinct) > 10 and not (counted and repeated):
        return "regression"
    raise ValueError(
        f"{source}: the whole numbers in {titles[0]} could be classes or amounts: "
        "give --task classification or --task regression"
    )


def _by_split(labelled: list[tuple[str, Entry, Any]]) -> dict[str, dict[str, Any]]:
    splits: dict[str, dict[str, Any]] = {"train": {}}
    for split, entry, label in labelled:
        if splits.setdefault(split, {}).setdefault(entry.path, label) != label:
            raise ValueError(
                f"{entry.place} labels {entry.path} again, differently: keep one row for each "
                "image, or give --task multilabel"
            )
    if not splits["train"]:
        raise ValueError("no training image has a label: fill in the table")
    return splits
