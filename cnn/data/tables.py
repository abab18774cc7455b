"""CSV in the Kaggle style: an image in each row, with or without a label and a header."""

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TextIO

import numpy as np

from cnn.core.arrays import Array
from cnn.data.layout import flat_shape
from cnn.data.names import natural_order
from cnn.data.streams import MAX_BYTES, open_data

MAX_LINE = 16 << 20
"""The most characters in one row."""

_PREVIEW_LINES = 30
_BLOCK_CELLS = 1 << 20
_LABEL_NAMES = ("label", "labels", "class", "target", "y", "digit", "category", "character")
_INDEX_NAME = re.compile(
    r"|unnamed: ?\d+|#|(image|row)?[ _]?(id|index|idx)|(file)?[ _]?(name|path)"
)
_NOT_A_VALUE = re.compile(r"n/?a|nan|<na>|null|none|#.+")

Line = tuple[int, str]  # its number in the file, and its text


class _Table(NamedTuple):
    separator: str | None  # None stands for any white space
    header: Line | None
    start: int  # the number of the first line of data
    width: int

    def lines(self, file: TextIO) -> Iterator[Line]:
        """The lines of data. Files that were joined end to end repeat their header."""
        header = self.header[1] if self.header else None
        return (line for line in _lines(file) if line[0] >= self.start and line[1] != header)

    def cells(self, line: Line) -> list[str]:
        cells = _split(line, self.separator)
        if len(cells) < self.width or any(cells[self.width :]):
            raise ValueError(
                f"line {line[0]} ends at column {_width(cells)}, but the table has {self.width}: "
                "the row is ragged or the file is cut short; mend or remove it"
            )
        return cells[: self.width]


def read_table(path: str) -> tuple[Array, Array | None]:
    """A flat image for each row, and the rows' labels if there is a column of them."""
    with (
        open_data(path) as stream,
        io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as file,  # type: ignore[type-var]
    ):
        table = _survey(list(itertools.islice(_lines(file), _PREVIEW_LINES)))
        pixels, label = _choose_columns(table, file)
        lines, blocks, labels, size = table.lines(file), [], [], 0
        while block := list(itertools.islice(lines, max(1, _BLOCK_CELLS // table.width))):
            values, texts = _read_block(table, block, pixels, label)
            blocks.append(values)
            labels += texts
            if (size := size + values.nbytes) > MAX_BYTES:
                raise ValueError(
                    f"by line {block[-1][0]} the table passes the limit of {MAX_BYTES >> 30} GiB: "
                    "save it as .npy, which is memory-mapped"
                )
        if label is None:
            return np.concatenate(blocks), None
        return np.concatenate(blocks), _read_labels(labels)


def _lines(file: TextIO) -> Iterator[Line]:
    """The lines that are not empty, from the start of the file."""
    file.seek(0)
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if "\0" in text:
            raise ValueError(f"line {number} is not UTF-8 text: save the table as CSV UTF-8")
        if len(text) > MAX_LINE:
            raise ValueError(f"line {number} is over the limit of {MAX_LINE:,} characters")
        if text.strip(',;|" \t\n\x1a\xa0'):
            yield number, text.rstrip("\n").lstrip("\ufeff")


def _split(line: Line, separator: str | None) -> list[str]:
    number, text = line
    if separator is None:
        text, separator = " ".join(text.split()), " "
    try:
        return [
            c.strip() for c in next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error as error:
        raise ValueError(f"line {number} is not CSV ({error}): check its quotes") from None


def _width(cells: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1]), 0)


def _number(cell: str) -> float | None:
    try:
        return None if "_" in cell else float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None


def _is_data(cells: list[str]) -> bool:
    filled = [cell for cell in cells[:64] if cell]
    numbers = sum(_number(cell) is not None for cell in filled)
    return numbers >= 2 and 2 * numbers > len(filled)


def _counts_columns(cells: list[str]) -> bool:
    """Whether this is pandas's header for unnamed columns: 0, 1, 2 and so on."""
    digits = [cell for cell in cells if cell.isdigit()]
    return len(digits) >= max(4, len(cells) - 3) and any(
        run == [str(index + first) for index in range(len(run))]
        for first, run in ((0, digits), (1, digits), (0, digits[1:]), (0, digits[:-1]))
    )


def _survey(preview: list[Line]) -> _Table:
    """Find the separator, the header and the first row of data, below any title."""
    longest = max((text for _, text in preview), key=len, default="")
    # The comma comes last because the other separators go with decimal commas.
    separator = next((mark for mark in "\t;|," if longest.count(mark) >= 3), None)
    if separator and separator != "," and "," in preview[-1][1] and separator not in preview[-1][1]:
        separator = ","
    if separator is None and preview and re.fullmatch(r"\S+,\S+", preview[0][1]) and " " in longest:
        raise ValueError(
            f"line {preview[0][0]} names columns, but the pixels below are parted by spaces within "
            "one cell: give each pixel a column"
        )
    rows = [_split(line, separator) for line in preview]
    first = next((index for index, cells in enumerate(rows) if _is_data(cells)), len(rows))
    if first < len(rows) and _counts_columns(rows[first]):
        first += 1
    if first == len(rows):
        raise ValueError(
            f"no row of numbers in its first {_PREVIEW_LINES} lines: "
            "each row must hold one image's pixels, a value to a cell"
        )
    width = Counter(map(_width, rows[first:])).most_common(1)[0][0]
    headers = [index for index in range(first) if 2 * _width(rows[index]) > max(width, 3)]
    if not headers:
        return _Table(separator, None, preview[first][0], width)
    # Of several header rows, take one that names the label, or else the last.
    header = max(reversed(headers), key=lambda index: _label_column(rows[index]) is not None)
    width = max(_width(rows[header]), min(width, len(rows[header])))  # its last name may be empty
    return _Table(separator, preview[header], preview[first][0], width)


def _label_column(header: list[str]) -> int | None:
    titles = [title.lstrip("# ").lower() for title in header]
    return next((titles.index(name) for name in _LABEL_NAMES if name in titles), None)


def _choose_columns(table: _Table, file: TextIO) -> tuple[list[int], int | None]:
    """The columns of the pixels, in order, and the column of the labels."""
    columns, label = list(range(table.width)), None
    if table.header:
        columns, label = _columns_by_name(table.cells(table.header))
    if label is None and not flat_shape(len(columns)):
        if not table.header and flat_shape(len(columns) - 2):
            # Perhaps pandas's index, then the label: only an index has no value twice.
            index, _ = _outer_cells(table, file, columns)
            columns = columns[1:] if len(set(index)) == len(index) else columns
        if flat_shape(len(columns) - 1):
            label = columns.pop(-1 if _labels_are_last(*_outer_cells(table, file, columns)) else 0)
    if not flat_shape(len(columns)):
        raise ValueError(
            f"line {table.start} starts a table with {len(columns)} columns of pixels, which is no "
            "square image, grey or colour: remove extra columns, or save other shapes as .npz"
        )
    return columns, label


def _columns_by_name(header: list[str]) -> tuple[list[int], int | None]:
    titles = [title.lstrip("# ").lower() for title in header]
    label = _label_column(header)
    columns = [i for i, name in enumerate(titles) if i != label and not _INDEX_NAME.fullmatch(name)]
    patterns = {column: re.sub(r"\d+", "0", titles[column]) for column in columns}
    usual = max(Counter(patterns.values()).items(), key=lambda item: item[1], default=("", 0))[0]
    pixels = [column for column in columns if patterns[column] == usual]
    others = [column for column in columns if patterns[column] != usual]
    if len(others) >= len(pixels) or len({titles[column] for column in pixels}) < len(pixels):
        return columns, label  # the names say nothing about order
    if label is None and others:
        if len(others) > 1:
            choices = ", ".join(repr(header[column]) for column in others[:5])
            raise ValueError(f"cannot tell which of {choices} is the label: name that column label")
        label = others[0]
    return sorted(pixels, key=lambda column: natural_order(titles[column])), label


def _outer_cells(table: _Table, file: TextIO, columns: list[int]) -> tuple[list[str], list[str]]:
    """Every row's cells in the first and the last of `columns`."""
    firsts, lasts = [], []
    for line in table.lines(file):
        cells = line[1].split(table.separator)
        if len(cells) != table.width or '"' in line[1]:
            cells = table.cells(line)
        firsts.append(cells[columns[0]].strip())
        lasts.append(cells[columns[-1]].strip())
    return firsts, lasts


def _labels_are_last(firsts: list[str], lasts: list[str]) -> bool:
    """Labels come first, as on Kaggle, unless only the last column can be what they are."""
    first, last = ({_number(cell) for cell in set(cells)} for cells in (firsts, lasts))
    if None in first or None in last:
        return None not in first and "" not in lasts
    numbered = 2 <= len(last) <= 100 and last <= set(range(2 * len(last) + 2))
    return numbered and (len(first) == 1 or len(first) > 2 * len(last) + 8)


def _read_block(
    table: _Table, block: list[Line], pixels: list[int], label: int | None
) -> tuple[Array, list[Line]]:
    """The pixels of some lines, and their labels' text."""
    values, texts = _parse_quickly(table, block, pixels, label) or _parse(
        table, block, pixels, label
    )
    if values.min() >= 0 and 1 < values.max() <= 255 and (values == np.rint(values)).all():
        values = values.astype(np.uint8)
    return values, [(line[0], text) for line, text in zip(block, texts, strict=label is not None)]


def _parse_quickly(
    table: _Table, block: list[Line], pixels: list[int], label: int | None
) -> tuple[Array, list[str]] | None:
    """NumPy's parser, for tidy lines. None leaves the others, and the messages, to `_parse`."""
    texts: list[str] = []

    def keep(cell: str) -> int:
        texts.append(cell.strip())
        return 0

    converters: dict[int | str, Callable[[str], int]] = {
        column: keep if column == label else len for column in set(range(table.width)) - set(pixels)
    }
    lines = [text for _, text in block]
    joined = "".join(lines).lower()
    whole = not any(mark in joined for mark in (".", "e-", "e+", "nan", "inf"))
    with contextlib.suppress(ValueError):
        values = np.loadtxt(
            lines,
            np.int64 if whole else np.float32,  # whole numbers parse ten times as fast
            comments=None,
            delimiter=table.separator,
            converters=converters,
            quotechar='"',
            ndmin=2,
        )
        tidy = values.shape == (len(block), table.width) and not any('"' in text for text in texts)
        if tidy and np.isfinite(values).all():
            return values.take(pixels, axis=1).astype(np.float32, copy=False), texts
    return None


def _parse(
    table: _Table, block: list[Line], pixels: list[int], label: int | None
) -> tuple[Array, list[str]]:
    values, texts = np.empty((len(block), len(pixels)), np.float32), []
    known: dict[str, float] = {}
    for row, line in enumerate(block):
        cells = table.cells(line)
        for column in pixels:
            if (cell := cells[column]) not in known:
                number = _number(cell)
                if number is None or not abs(number) < 1e38:
                    raise ValueError(
                        f"line {line[0]}, column {column + 1}: {cell[:40]!r} is not a pixel's "
                        "value: every cell must hold a finite number"
                    )
                known[cell] = number
        values[row] = [known[cells[column]] for column in pixels]
        if label is not None:
            texts.append(cells[label])
    return values, texts


def _read_labels(cells: list[Line]) -> Array:
    """Whole numbers if every label is a number, otherwise names."""
    texts = [unicodedata.normalize("NFC", text) for _, text in cells]
    counts = Counter(texts)
    numbers = {text: number for text in counts if (number := _number(text)) is not None}
    mostly_numbers = 2 * sum(counts[text] for text in numbers) > len(texts)
    spellings: dict[str, str] = {}
    for text, count in counts.items():
        plain = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        problem = None
        if not text or (mostly_numbers and _NOT_A_VALUE.fullmatch(plain)):
            problem = "is missing: fill it in or remove the row"
        elif len(text) > 200 or re.search("[\udc80-\udcff]", text):
            problem = "is not UTF-8 text of up to 200 characters: save the table as CSV UTF-8"
        elif text in numbers:
            if len(numbers) == len(counts) and not (
                numbers[text] % 1 == 0 and abs(numbers[text]) < 2**53
            ):
                problem = "must be a whole number or a name"
        elif len(plain) > 1:  # A and a are two classes, and so are 9 and A
            if mostly_numbers and count == 1:
                problem = "is not a number, as the others are: mend it or remove the row"
            elif spellings.setdefault(plain, text) != text:
                problem = f"is also spelled {spellings[plain]!r}: use one spelling for a class"
        if problem:
            raise ValueError(
                f"line {cells[texts.index(text)][0]}: the label {text[:40]!r} {problem}"
            )
    if len(numbers) < len(counts):
        return np.array(texts)
    return np.array([numbers[text] for text in texts], np.int64)
