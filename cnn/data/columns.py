"""What a label table's columns ask for: a class, several labels, or numbers."""

import re
import unicodedata
from collections.abc import Collection, Iterable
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
_NO_ANSWER = re.compile(r"(?i)#?n/a|#[a-z/0]+[!?]")  # no class is called so, though one may be NA
_BRACKETS_AND_QUOTES = re.compile(r"""^\[['"]?|['"]?]$|['"],? ?['"]""")
_AMOUNT = re.compile(r"[$€£¥] ?-?[\d.,]+|-?[\d.,]+( ?[%°$€£¥]| [^\W\d]{1,5}|[kcm][gml])")
_TAGS_TITLE = re.compile(r"labels|tags|classes|categories")
_CLASS_TITLE = re.compile(r"label|class|categor|digit|character|species|breed|type|kind|_id$")


class Entry(NamedTuple):
    """A row of a table: its image, its place for messages, and its cells by their titles."""

    path: str
    place: str
    cells: dict[str, str]


Cells = list[tuple[str, Entry, list[str]]]  # each row's split, and its cells in the chosen columns
Labelled = list[tuple[str, Entry, Any]]
Reading = tuple[str, list[Any] | None, Labelled]


def read_labels(
    entries: dict[str, list[Entry]], request: Request
) -> tuple[str, list[Any] | None, dict[str, dict[str, Any]]]:
    """The task, what its outputs stand for unless they are classes, and each split's labels."""
    source, task = entries["train"][0].place.rpartition(": ")[0], request.task
    titles = _choose_columns(entries["train"], request, source)
    # A table without those columns, such as a competition's test set, gives no labels.
    rows = [(s, e, cells) for s in entries for e in entries[s] if (cells := _cells(e, titles))]
    rows = [row for row in rows if not any(map(_NO_ANSWER.fullmatch, row[2]))]
    columns = [{cells[index] for _, _, cells in rows} for index in range(len(titles))]
    if len(titles) == 1 and task in (None, "multilabel") and _are_lists(columns[0]):
        rows = [(s, e, [_BRACKETS_AND_QUOTES.sub(",", cell)]) for s, e, [cell] in rows if cell]
        task, classes, labelled = _read_tags(rows, ",")
        return task, classes, _by_split(labelled)
    may_be_flags = task == "multilabel" or (len(titles) > 1 and task != "regression")
    if may_be_flags and all(map(_is_flags, columns)):
        task, classes, labelled = _read_flags(rows, titles, columns, task, source)
    elif len(titles) == 1 and (separator := _tag_separator(rows, titles[0], task, source)):
        task, classes, labelled = _read_tags(rows, separator)
    else:
        task, classes, labelled = _read_values(rows, titles, task, source)
    return task, classes, _by_split(labelled)


def _read_flags(
    rows: Cells, titles: list[str], columns: list[set[str]], task: str | None, source: str
) -> Reading:
    """A column of yes or no for each label. Where a column never says no, an empty cell does."""
    truths = [{cell: truth(cell) for cell in column} for column in columns]
    truths = [known if 0 in known.values() else known | {"": 0} for known in truths]
    labelled: Labelled = [
        (split, entry, flags)
        for split, entry, cells in rows
        if None not in (flags := [known[cell] for known, cell in zip(truths, cells, strict=True)])
    ]
    counts = {sum(flags) for _, _, flags in labelled}
    if task != "classification" and (task or counts != {1}):
        return "multilabel", titles, labelled
    if counts - {0, 1}:
        raise ValueError(f"{source} gives images several labels: use --task multilabel")
    return (
        "classification",
        None,
        [(s, e, titles[hot.index(1)]) for s, e, hot in labelled if 1 in hot],
    )


def _read_tags(rows: Cells, separator: str) -> Reading:
    """Several labels in one cell. An image may also have a row for each of its labels."""
    tags = {(split, entry.path): set[str]() for split, entry, _ in rows}
    for split, entry, [cell] in rows:
        found = unicodedata.normalize("NFC", cell).split(separator)
        tags[split, entry.path] |= {tag.strip() for tag in found} - {""}
    # This refuses a label that is spelled in two ways.
    csvfile.read_column([(e.place, tag) for s, e, _ in rows for tag in sorted(tags[s, e.path])])
    classes = sorted(set().union(*tags.values()), key=names.natural_order)
    labelled = [(s, e, [tag in tags[s, e.path] for tag in classes]) for s, e, _ in rows]
    return "multilabel", classes, labelled


def _read_values(rows: Cells, titles: list[str], task: str | None, source: str) -> Reading:
    """One class, or a number in each column. Among names, `null` may be a class."""
    firsts = {cells[0] for _, _, cells in rows}
    numeric = any(csvfile.number(cell) is not None and not is_missing(cell) for cell in firsts)
    rows = [row for row in rows if not any(is_missing(c) if numeric else not c for c in row[2])]
    if not rows:
        raise ValueError(f"{source}: no row has a label in {names.some(titles)}")
    values = [
        csvfile.read_column([(entry.place, cells[index]) for _, entry, cells in rows])
        for index in range(len(titles))
    ]
    task = _task_of(titles, values, task, source)
    labels = np.stack(values, axis=1) if task == "regression" else values[0]
    labelled = [(s, e, label) for (s, e, _), label in zip(rows, labels.tolist(), strict=True)]
    return task, titles if task == "regression" else None, labelled


def _choose_columns(entries: list[Entry], request: Request, source: str) -> list[str]:
    titles = entries[0].cells
    if request.target:
        target = [n for t in request.target for n in ([t] if _titled(t, titles) else t.split(","))]
        if unknown := [name for name in target if not _titled(name, titles)]:
            choices = names.some(list(titles), 20)
            raise ValueError(f"{source} has no column {unknown[0]!r}: --target takes {choices}")
        return [_titled(name, titles)[0] for name in target]
    columns = {text: [entry.cells.get(text, "") for entry in entries] for text in titles}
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
    named = [text for text in titles if title(text) in {*csvfile.LABEL_TITLES} - {"y"}]
    if len(named) == 1:
        return named
    raise ValueError(
        f"{source}: cannot tell which of the columns {names.some(list(columns), 20)} to learn: "
        "name one or more with --target"
    )


def _titled(name: str, titles: Collection[str]) -> list[str]:
    """The title that `name` spells, if any: exactly, or else in another letter case."""
    return [name] if name in titles else [text for text in titles if title(text) == title(name)][:1]


def _cells(entry: Entry, titles: list[str]) -> list[str]:
    found = [entry.cells[text] for name in titles for text in _titled(name, entry.cells)]
    if 0 < len(found) < len(titles):
        raise ValueError(f"{entry.place} lacks some of the columns {names.some(titles, 20)}")
    return found


def truth(cell: str) -> int | None:
    return _TRUTHS.get(cell.casefold(), _TRUTHS.get(csvfile.number(cell)))


def _are_lists(cells: set[str]) -> bool:
    """Whether they are lists of names, as pandas writes them: `['cat', 'dog']`."""
    return any(cells) and all(re.fullmatch(r"""|\[(['"].*['"])?]""", cell) for cell in cells)


def _is_flags(cells: Iterable[str]) -> bool:
    distinct = set(cells)
    two_noes = {"0", "-1"} <= distinct
    return not two_noes and all(truth(c) is not None or is_missing(c) for c in distinct)


def _tag_separator(rows: Cells, name: str, task: str | None, source: str) -> str | None:
    """What parts the labels within a cell, if cells hold several."""
    if task not in (None, "multilabel"):
        return None
    distinct = {cell for _, _, [cell] in rows if cell}
    numeric = all(csvfile.number(cell) is not None or is_missing(cell) for cell in distinct)
    if task is None and numeric and not _TAGS_TITLE.fullmatch(title(name)):
        return None
    pairs = {(entry.path, cell) for _, entry, [cell] in rows}
    row_for_each = len(pairs) > 1.2 * len(dict(pairs))
    for separator in ";|" if row_for_each else ";|, ":
        parted = [[tag.strip() for tag in cell.split(separator)] for cell in distinct]
        tags = [tag for cell in parted for tag in cell]
        if len(tags) == len(distinct):
            continue
        if task or (separator in ";|" and len(set(tags)) < len(tags)):
            return separator
        if len(set(tags)) < len(distinct) + numeric and len(set(map(len, parted))) > 1:
            raise ValueError(
                f"{source}: {max(distinct, key=len)!r} could be one class or several labels: "
                f"give --task {'regression' if numeric else 'classification'} or --task multilabel"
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
        if len(distinct) > 10 and all(map(_AMOUNT.fullmatch, distinct.tolist())):
            raise ValueError(
                f"{source}: {titles[0]} holds amounts such as {str(values[0])!r}: write them "
                "without units, or give --task classification"
            )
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


def _by_split(labelled: Labelled) -> dict[str, dict[str, Any]]:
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
