"""Tables with a sample in each row: Kaggle's images, or the UCR archive's signals."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TextIO

import numpy as np

from cnn.core.arrays import Array
from cnn.data import csvfile
from cnn.data.csvfile import Line, Row, number, title
from cnn.data.layout import flat_shape
from cnn.data.levels import is_whole
from cnn.data.names import natural_order, some
from cnn.data.streams import MAX_BYTES

_BLOCK_CELLS = 1 << 20
_SHORTEST_RUN = 8  # of numbered columns beside a longer one; fewer are other targets, or remarks
_SUMMARY = re.compile(r"(grand |sub)?totals?|sum|mean|average|avg|count|min|max", re.IGNORECASE)

Size = int | Literal["square"] | None  # of a sample: so many values, a square image, or any


class Table(NamedTuple):
    values: Array
    labels: Array | None
    notes: list[str]
    titles: tuple[str, ...] | None  # of the values, if several kinds of name leave their order open


class _Body(NamedTuple):
    separator: str | None
    header: Row | None
    start: int  # the number of the first line of data
    width: int

    def lines(self, file: TextIO) -> Iterator[Line]:
        """The lines of data. Files that were joined end to end repeat their header."""
        header = None
        for line in csvfile.lines(file):
            if self.header and line[0] == self.header.line:
                header = line[1]
            elif line[0] >= self.start and line[1] != header:
                yield line

    def cells(self, row: Row) -> list[str]:
        if len(row.cells) < self.width or row.width > self.width:
            raise ValueError(
                f"line {row.line} ends at column {row.width}, but the table has {self.width}: "
                "the row is ragged or the file is cut short; give every sample one length"
            )
        return row.cells[: self.width]


def read_table(path: str, size: Size, target: Sequence[str] = ()) -> Table:
    """Each row's values, and its label if a column holds them.

    Where a sample may have any `size`, one column must be the label.
    """
    with csvfile.open_table(path) as file:
        body = _survey(*csvfile.preview(file))
        columns, label = _choose_columns(body, file, size, target)
        lines, parts, labels, taken = body.lines(file), [], [], 0
        while block := list(itertools.islice(lines, max(1, _BLOCK_CELLS // body.width))):
            values, texts = _parse_tidy(body, block, columns, label) or _parse(
                body, block, columns, label
            )
            small = values.size and values.min() >= 0 and 1 < values.max() <= 255
            parts.append(values.astype(np.uint8) if small and is_whole(values) else values)
            labels += texts
            if (taken := taken + parts[-1].nbytes) > MAX_BYTES:
                raise ValueError(
                    f"by line {block[-1][0]} the table passes the limit of {MAX_BYTES >> 30} GiB: "
                    "save it as .npy, which is memory-mapped"
                )
        values, notes = np.concatenate(parts), list[str]()
        if body.header and (unread := _unread(body.header.cells, {label, *columns})):
            notes.append(f"{path}: left out, as no part of a sample: {some(unread)}")
        while _ends_in_summary(values, [text for _, text in labels]):
            notes.insert(0, f"{path}: {labels[-1][0]} sums up the others, and is left out")
            values, labels = values[:-1], labels[:-1]
        found = None if label is None else csvfile.read_column(labels)
        return Table(values, found, notes, _open_titles(body.header, columns))


def _open_titles(header: Row | None, columns: list[int]) -> tuple[str, ...] | None:
    titles = tuple(title(header.cells[column]) for column in columns) if header else ()
    kinds = {re.sub(r"[\W\d]", "", name) for name in titles}
    return titles if len(kinds) > 1 and len(set(titles)) == len(titles) else None


def _unread(header: list[str], read: set[int | None]) -> list[str]:
    others = (text for place, text in enumerate(header) if place not in read)
    return [text for text in others if not csvfile.INDEX_TITLE.fullmatch(title(text))]


def _ends_in_summary(values: Array, labels: list[str]) -> bool:
    """Whether the last row is a spreadsheet's total or mean, by its name or by its values."""
    if len(values) < 3:
        return False
    if labels[-1] not in labels[:-1] and _SUMMARY.fullmatch(labels[-1].rstrip(":")):
        return True
    if labels[-1] and labels[-1] in labels[:-1] and number(labels[-1]) is None:
        return False
    # The first rows already rule out nearly every table.
    if values.min() >= 0 and (values[:-1][:100].sum(axis=0) > 1.001 * values[-1]).any():
        return False
    totals = values[:-1].sum(axis=0, dtype=np.float64)
    return bool(np.count_nonzero(totals) > 2 and np.allclose(values[-1], totals, 1e-3, 0))


def _is_data(cells: list[str]) -> bool:
    filled = [cell for cell in cells[:64] if cell]
    numbers = sum(number(cell) is not None for cell in filled)
    return numbers >= 2 and 2 * numbers > len(filled)


def _counts_columns(cells: list[str]) -> bool:
    """Whether this is pandas's header for unnamed columns: 0, 1, 2 and so on."""
    digits = [cell for cell in cells if cell.isdigit()]
    return len(digits) >= max(4, len(cells) - 3) and any(
        run == [str(index + first) for index in range(len(run))]
        for first, run in ((0, digits), (1, digits), (0, digits[1:]), (0, digits[:-1]))
    )


def _is_axis(first: Row, others: list[Row]) -> bool:
    """Whether a row of numbers is a header: a title, and wavelengths or times in order."""

    def in_order(row: Row) -> bool:
        steps = np.diff([value for cell in row.cells if (value := number(cell)) is not None])
        return len(steps) >= 7 and bool((steps > 0).all() or (steps < 0).all())

    words = {cell for cell in first.cells if cell and number(cell) is None}
    alike = (in_order(row) or words & {*row.cells} for row in others)
    return bool(words and others) and in_order(first) and not any(alike)


def _survey(separator: str | None, rows: list[Row]) -> _Body:
    """Find the header and the first row of data, below any title."""
    first = next((index for index, row in enumerate(rows) if _is_data(row.cells)), len(rows))
    if first < len(rows) and (
        _counts_columns(rows[first].cells) or _is_axis(rows[first], rows[first + 1 :])
    ):
        first += 1
    if first == len(rows):
        raise ValueError(
            f"no row of numbers in its first {csvfile.PREVIEW_LINES} lines: give each pixel a "
            "column and each sample a row, or name image files in the table's folder or below it"
        )
    width = Counter(row.width for row in rows[first:]).most_common(1)[0][0]
    headers = [row for row in rows[:first] if 2 * row.width > max(width, 3)]
    if not headers:
        return _Body(separator, None, rows[first].line, width)
    # Of several header rows, take one that names the label, or else the last.
    header = max(reversed(headers), key=lambda row: _titled(row, csvfile.LABEL_TITLES) is not None)
    width = max(header.width, min(width, len(header.cells)))  # its last name may be empty
    return _Body(separator, header, rows[first].line, width)


def _titled(header: Row | None, wanted: Sequence[str]) -> int | None:
    titles = [title(cell) for cell in header.cells] if header else []
    return next((titles.index(title(name)) for name in wanted if title(name) in titles), None)


def _choose_columns(
    body: _Body, file: TextIO, size: Size, target: Sequence[str]
) -> tuple[list[int], int | None]:
    """The columns of the values, in order, and the column of the labels."""
    fits = flat_shape if size == "square" else None if size is None else size.__eq__
    label = _titled(body.header, target or csvfile.LABEL_TITLES)
    if target and (label is None or len(target) > 1):
        raise ValueError(f"--target must name one of its columns, not {', '.join(target)}")
    columns = list(range(body.width))
    if body.header:
        columns, label = _columns_by_name(body.cells(body.header), label, fits)
    if label is None and len(columns) > 2 and not (fits and fits(len(columns))):
        first, second, third, last = _cells_in(body, file, [*columns[:3], columns[-1]])
        index = fits(len(columns) - 2) if fits else _is_index(first, second, third, last)
        if not body.header and index and len(set(first)) == len(first):  # as no labels are
            columns, first, second = columns[1:], second, third
        place = -1 if _labels_are_last(first, second, last) else 0
        named_as_values = body.header and _has_fractions(first) and not place
        if fits(len(columns) - 1) if fits else not named_as_values:
            label = columns.pop(place)
    if isinstance(size, int) and len(columns) != size:
        raise ValueError(f"it has {len(columns)} columns of values, but the model takes {size}")
    if not columns or (fits and not fits(len(columns))):
        raise ValueError(
            f"line {body.start} starts a table with {len(columns)} columns of pixels, which is no "
            "square image, grey or colour: for signals give --preset signals; otherwise remove "
            "extra columns, or save other shapes as .npz"
        )
    return columns, label


def _columns_by_name(
    header: list[str], label: int | None, fits: Callable[[int], object] | None
) -> tuple[list[int], int | None]:
    """The values are the numbered columns: the largest run of them if it fits, and else all."""
    titles = [title(cell) for cell in header]
    columns = [
        i for i, name in enumerate(titles) if i != label and not csvfile.INDEX_TITLE.fullmatch(name)
    ]
    patterns = {column: re.sub(r"-?\d+([.,]\d+)?", "0", titles[column]) for column in columns}
    runs = Counter(pattern for pattern in patterns.values() if "0" in pattern)
    wanted = {run for run, count in runs.most_common(1) if fits and fits(count)}
    wanted = wanted or {
        run for run, count in runs.items() if count >= min(max(runs.values()), _SHORTEST_RUN)
    }
    pixels = [column for column in columns if patterns[column] in wanted]
    others = [column for column in columns if patterns[column] not in wanted]
    if len(others) >= len(pixels) or len({titles[column] for column in pixels}) < len(pixels):
        return columns, label  # the names say nothing about order
    if label is None and others:
        if len(others) > 1:
            choices = ", ".join(repr(header[column]) for column in others[:5])
            raise ValueError(f"cannot tell which of {choices} is the label: give --target")
        label = others[0]
    form, *other_forms = {re.sub(r"\d+", "0", titles[column]) for column in pixels}
    if other_forms or form.lstrip("-") == "0" or "." in form:  # times do not sort as names do
        return pixels, label
    return sorted(pixels, key=lambda column: natural_order(titles[column])), label


def _cells_in(body: _Body, file: TextIO, columns: list[int]) -> list[list[str]]:
    """Every row's cells in each of a few columns."""
    texts = (text for _, text in body.lines(file))
    try:
        cells = np.loadtxt(
            texts, object, None, body.separator, usecols=columns, quotechar='"', ndmin=2
        ).tolist()
    except ValueError:
        rows = csvfile.rows(body.lines(file), body.separator)
        cells = [[found[column] for column in columns] for found in map(body.cells, rows)]
    return [[cell.strip(' "') for cell in column] for column in zip(*cells, strict=True)]


def _has_fractions(cells: list[str]) -> bool:
    return any(value and value % 1 for value in map(number, set(cells)))


def _is_index(firsts: list[str], seconds: list[str], thirds: list[str], lasts: list[str]) -> bool:
    """Whether a signal's first column numbers the rows, in order or after they were shuffled."""
    numbers = [*map(number, firsts)]
    if len(numbers) <= 4 or None in numbers or _has_fractions(firsts):
        return False
    labelled = any(1 < len({*cells}) <= len(cells) / 2 for cells in (seconds, lasts))
    counting = numbers in ([*range(len(numbers))], [*range(1, len(numbers) + 1)])
    return counting or (labelled and _has_fractions(thirds))


def _labels_are_last(firsts: list[str], seconds: list[str], lasts: list[str]) -> bool:
    """Labels come first, as on Kaggle, unless only the last column can be what they are."""
    first, last = ({*map(number, set(cells))} for cells in (firsts, lasts))
    if None in first or None in last:
        return None not in first and "" not in lasts
    numbered = 2 <= len(last) <= 100 and last <= set(range(-1, 2 * len(last) + 2))
    fractions = [*map(_has_fractions, (firsts, seconds, lasts))]
    if fractions == [True, True, False] and 1 < len(last) <= len(lasts) / 2:
        return True
    return numbered and (fractions[0] or len(first) == 1 or len(first) > 2 * len(last) + 8)


def _parse_tidy(
    body: _Body, block: list[Line], columns: list[int], label: int | None
) -> tuple[Array, list[tuple[str, str]]] | None:
    """NumPy's parser, which is fast. None leaves untidy lines, and the messages, to `_parse`."""
    texts: list[str] = []

    def keep(cell: str) -> int:
        texts.append(cell.strip())
        return 0

    converters: dict[int | str, Callable[[str], int]] = {
        column: keep if column == label else len for column in set(range(body.width)) - set(columns)
    }
    lines = [text for _, text in block]
    joined = "".join(lines).lower()
    whole = not any(mark in joined for mark in (".", "e-", "e+", "nan", "inf"))
    dtype = np.int64 if whole else np.float32  # whole numbers parse ten times as fast
    with contextlib.suppress(ValueError):
        values = np.loadtxt(lines, dtype, None, body.separator, converters, quotechar='"', ndmin=2)
        tidy = values.shape == (len(block), body.width) and '"' not in "".join(texts)
        if tidy and np.isfinite(values).all():
            places = [f"line {line}" for line, _ in block]
            labels = list(zip(places, texts or [""] * len(block), strict=True))
            return values.take(columns, axis=1).astype(np.float32, copy=False), labels
    return None


def _parse(
    body: _Body, block: list[Line], columns: list[int], label: int | None
) -> tuple[Array, list[tuple[str, str]]]:
    values, labels = np.empty((len(block), len(columns)), np.float32), []
    known: dict[str, float] = {}
    for index, row in enumerate(csvfile.rows(block, body.separator)):
        cells = body.cells(row)
        for column in columns:
            if (cell := cells[column]) not in known:
                value = number(cell)
                if value is None or not abs(value) < 1e38:
                    raise ValueError(
                        f"line {row.line}, column {column + 1}: {cell[:40]!r} is not a value: "
                        "every cell must hold a finite number"
                    )
                known[cell] = value
        values[index] = [known[cells[column]] for column in columns]
        labels.append((f"line {row.line}", "" if label is None else cells[label]))
    return values[: len(labels)], labels
