"""The rows of a text table, whatever its separator, and the numbers or names in a column."""

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TextIO

import numpy as np

from cnn.core.arrays import Array
from cnn.data.streams import open_data

MAX_LINE = 16 << 20
"""The most characters in one line."""
PREVIEW_LINES = 30
LABEL_TITLES = ("label", "labels", "class", "target", "y", "digit", "category", "character")
INDEX_TITLE = re.compile(
    r"|unnamed: ?\d+|#|(image|img|row)?[ _]?(id|index|idx)|(file)?[ _]?(name|path)"
)

_NOT_A_VALUE = re.compile(r"|n/?a|nan|<na>|null|#[a-z/0]+[!?]?|[-?]")

Line = tuple[int, str]  # its number in the file, and its text


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells up to the last that is not empty."""
        return next((end for end in range(len(self.cells), 0, -1) if self.cells[end - 1]), 0)


@contextlib.contextmanager
def open_table(path: str) -> Iterator[TextIO]:
    with (
        open_data(path) as stream,
        io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as file,  # type: ignore[type-var]
    ):
        yield file


def lines(file: TextIO) -> Iterator[Line]:
    """The lines that are not empty, from the start of the file."""
    file.seek(0)
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if "\0" in text:
            raise ValueError(f"line {number} is not UTF-8 text: save the table as CSV UTF-8")
        if len(text) > MAX_LINE:
            raise ValueError(f"line {number} is over the limit of {MAX_LINE:,} characters")
        if text.strip(",;| \t\n\x1a\xa0"):
            yield number, text.rstrip("\n").lstrip("\ufeff")


def rows(source: Iterable[Line], separator: str | None, whole: bool = True) -> Iterator[Row]:
    """The rows that are not empty. A `separator` of None stands for any white space.

    Unless `source` is the `whole` table, it may end within quotes.
    """
    numbers: list[int] = []  # of the lines that the row in hand has taken

    def texts() -> Iterator[str]:
        for number, text in source:
            numbers.append(number)
            yield (text if separator else " ".join(text.split())) + "\n"
        if numbers and whole:
            raise csv.Error("a quote is never closed")

    try:
        for cells in csv.reader(texts(), delimiter=separator or " ", skipinitialspace=True):
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(numbers[0], stripped)
            numbers.clear()
    except csv.Error as error:
        raise ValueError(f"line {numbers[0]} is not CSV ({error}): check its quotes") from None


def preview(file: TextIO) -> tuple[str | None, list[Row]]:
    """The separator, which is the first that parts most lines, and the first rows."""
    start = list(itertools.islice(lines(file), PREVIEW_LINES))
    # The comma comes late because the others go with decimal commas.
    for separator in "\t;|,":
        with contextlib.suppress(ValueError):
            found = list(rows(start, separator, whole=False))
            parted = [len(row.cells) > 1 for row in found]
            # A title may lack the separator. A header never does, unless it is only in cells.
            by_commas = separator != "," and all("," in row.cells[0] for row in found)
            if 2 * sum(parted) > len(parted) and (all(parted) or not by_commas):
                return separator, found
    return None, list(rows(start, None, whole=False))


def title(cell: str) -> str:
    """A column's name, as it is compared."""
    return cell.lstrip("# ").casefold()


def number(cell: str) -> float | None:
    try:
        return None if "_" in cell else float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None


def is_missing(cell: str) -> bool:
    return bool(_NOT_A_VALUE.fullmatch(cell.casefold()))


def _thousands_mark(numbers: Mapping[str, float]) -> str | None:
    """A comma before three digits, or such a point if 950 stands beside 1.200."""
    for mark in ",.":
        marked = [text for text in numbers if mark in text]
        if marked and all(re.fullmatch(r"-?[1-9]\d{0,2}[,.]\d{3}", text) for text in marked):
            bare = max((value for text, value in numbers.items() if mark not in text), default=0)
            if mark == "," or (bare >= 100 and any(text.endswith("0") for text in marked)):
                return mark
    return None


def read_column(cells: Sequence[tuple[str, str]]) -> Array:
    """Floats if every label is a number, otherwise names. Each comes after its place."""
    texts = [unicodedata.normalize("NFC", text) for _, text in cells]
    counts = Counter(texts)
    numbers = {text: value for text in counts if (value := number(text)) is not None}
    mostly_numbers = 2 * sum(counts[text] for text in numbers) > len(texts)
    grouping = _thousands_mark(numbers)
    spellings: dict[str, str] = {}
    for text, count in counts.items():
        plain = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
        problem = None
        if not text or (mostly_numbers and len(text) > 1 and is_missing(text)):
            problem = "is missing: fill it in or remove the row"
        elif "\n" in text:
            problem = "runs over several lines: check its quotes"
        elif len(text) > 200 or re.search("[\udc80-\udcff]", text):
            problem = "is not UTF-8 text of up to 200 characters: save the table as CSV UTF-8"
        elif text in numbers:
            if len(numbers) == len(counts) and not abs(numbers[text]) < 2**53:
                problem = "is too large"
            elif grouping and grouping in text:
                problem = f"could be thousands or a fraction: write it without the {grouping!r}"
        elif len(plain) > 1:  # A and a are two classes, and so are 9 and A
            if mostly_numbers and count == 1:
                problem = "is not a number, as the others are: mend it or remove the row"
            elif spellings.setdefault(plain, text) != text:
                problem = f"is also spelled {spellings[plain]!r}: use one spelling for a class"
        if problem:
            raise ValueError(f"{cells[texts.index(text)][0]}: the label {text[:40]!r} {problem}")
    return np.array(texts if len(numbers) < len(counts) else [numbers[text] for text in texts])
