"""Images with tables that name them and give their labels."""

import functools
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cnn.data import csvfile, names
from cnn.data.columns import Entry, read_labels, truth
from cnn.data.csvfile import Row, title
from cnn.data.decoding import has_image_suffix, images_in
from cnn.data.image_sets import read_files
from cnn.data.layout import flat_shape
from cnn.data.samples import Found, Request

_DEPTH = 2
_PIXEL_COLUMNS = 64  # a wider table with room for a square image is not searched for stems
_FILE_TITLE = re.compile(r"file|name|path|image|img|photo|picture|id\b")
_NAMING_TITLE = re.compile(r"(file|path|image|img|photo|picture)([ _]?(file|name|path|id|no|nr))*")
_COUNTING_TITLE = re.compile(r"|no\.?|nr\.?|row|index|idx|unnamed: ?\d+")
_FLAG_TITLE = re.compile(r"is[ _]?(train|test|val|valid|validation)(ing)?([ _]?(image|img|set))?")
_SPLIT_TITLE = re.compile(r"(data)?[ _]?(split|set|subset|usage|partition|phase)")
_LABELS_NAME = re.compile(r"label|class|annot|target|truth|train")
_PART_NAME = re.compile(r"image|img|photo|picture|part|batch|folder|chunk|shard")


class LabelTable(NamedTuple):
    path: str
    titles: list[str]  # of the columns beside the files' names
    rows: list[tuple[int, str, list[str]]]  # line, file's name, other cells
    images: "_Index"


class _Index:
    """The image files below a folder, by name, by stem, and by number, as spreadsheets keep it."""

    def __init__(self, root: str) -> None:
        self.root, self.paths = root, list(images_in(root))
        folders = {os.path.dirname(path) for path in self.paths}
        self._folder_names = {_parts(folder)[-1] for folder in folders}
        self._splits = {_split_of_folder(folder.removeprefix(root)) for folder in folders}
        self._suffixes = {os.path.splitext(path)[1].casefold() for path in self.paths}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for path in self.paths:
            *_, folder, name = _parts(path)
            stem = os.path.splitext(name)[0]
            for key in {name, stem, f"{folder}/{name}", f"{folder}/{stem}"}:
                self._by_name[key].append(path)
            if stem.isdigit():
                self._by_name[f"#/#{stem.lstrip('0')}"].append(path)

    def candidates(self, cell: str) -> list[str]:
        *folders, name = _parts(cell)
        stem, suffix = os.path.splitext(name)
        if has_image_suffix(name) and suffix not in self._suffixes:  # the set has been converted
            name = stem
        keys = ["/".join([*folders[-1:], name]), name, f"#/#{name.lstrip('0')}" * name.isdigit()]
        return next(filter(None, map(self._by_name.get, keys)), [])

    def find(self, cell: str, table: str, split: str | None) -> str | None:
        """Of files with that name: the one on the given path, or else in the table's split."""
        wanted, home = _parts(cell)[-2::-1], os.path.dirname(table)

        def closeness(path: str) -> tuple[int, ...]:
            folders = _parts(path)[-2::-1]
            shared = sum(itertools.takewhile(bool, map(str.__eq__, wanted, folders)))
            beside = path.startswith(os.path.join(home, ""))
            return shared, beside, _split_of(path, self.root) == split, cell in path

        def is_elsewhere(path: str) -> bool:  # a namesake must not stand in for a missing file
            if wanted and wanted[0] in self._folder_names:
                return wanted[0] != _parts(path)[-2]
            return split in self._splits - {None} and _split_of(path, self.root) not in (
                None,
                split,
            )

        found = [path for path in self.candidates(cell) if not is_elsewhere(path)]
        if len(found) > 1:
            found.sort(key=closeness, reverse=True)
            if closeness(found[0]) == closeness(found[1]):
                raise ValueError(
                    f"{table}: {cell!r} could be {found[0]} or {found[1]}: give its path"
                )
        return found[0] if found else None


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]", unicodedata.normalize("NFC", path).casefold())


def _split_of(path: str, root: str) -> str | None:
    """The split that the folders between `root` and a file name."""
    return _split_of_folder(os.path.dirname(path).removeprefix(root))


@functools.lru_cache(maxsize=1024)
def _split_of_folder(folder: str) -> str | None:
    return next(filter(None, (names.parse(part).split for part in folder.split(os.sep))), None)


def find_tables(source: str) -> list[LabelTable]:
    """The tables that name images: `source` itself, or those in or below that folder."""
    root = source if os.path.isdir(source) else os.path.dirname(source) or os.curdir
    index, tables = None, []
    for path in _tables_in(root, _DEPTH) if root == source else [source]:
        try:
            with csvfile.open_table(path) as file:
                separator, start = csvfile.preview(file)
                named = any(has_image_suffix(cell) for row in start for cell in row.cells[:8])
                width = max((row.width for row in start), default=0)
                square = any(flat_shape(width - others) for others in range(4) if width > others)
                if square and width > _PIXEL_COLUMNS and not named:
                    continue
                index = index or _Index(root)
                rows = list(csvfile.rows(csvfile.lines(file), separator)) if index.paths else []
        except ValueError:
            if _LABELS_NAME.search(os.path.basename(path).lower()) and any(images_in(root)):
                raise
            continue
        if table := _as_label_table(path, rows, index):
            tables.append(table)
    return tables


def _tables_in(folder: str, depth: int) -> Iterator[str]:
    subfolders, files = names.list_folder(folder, r"\.(txt|[ct]sv|[gx]z)")
    for path in files:
        name = os.path.basename(path).lower()
        is_text = name.endswith(".txt") and (_LABELS_NAME.search(name) or names.parse(name).split)
        if (is_text or re.search(r"\.[ct]sv(\.[gx]z)?$", name)) and "submission" not in name:
            yield path
    for subfolder in subfolders if depth else ():
        if os.access(subfolder, os.R_OK | os.X_OK):
            yield from _tables_in(subfolder, depth - 1)


def _naming_column(path: str, rows: list[Row], index: _Index) -> int | None:
    """Row numbers may match files by chance, so suffixes and titles come before matches."""
    spread, ranks, files = rows[:: max(1, len(rows) // 200)], {}, {}
    tops = [[*map(title, cells)] for cells in zip(*(row.cells for row in rows[:3]), strict=True)]
    counted = any(_COUNTING_TITLE.fullmatch(titles[0]) for titles in tops)
    for column, titles in enumerate(tops):
        files[column] = [index.candidates(row.cells[column]) for row in spread]
        found = {row.cells[column] for row, on in zip(spread, files[column], strict=True) if on}
        may_name = bool({"id", "name"} & {*titles})
        names_files = any(map(_NAMING_TITLE.fullmatch, titles)) or (may_name and counted)
        if (suffixed := any(map(has_image_suffix, found))) or len(found) >= 0.4 * len(spread):
            ranks[column] = suffixed, names_files, len(found), may_name
    best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if rivals := [one for one in best if files[one] != files[best[0]] and not ranks[one][0]]:
        raise ValueError(
            f"{path}: columns {best[0] + 1} and {rivals[0] + 1} could each name the images: give "
            "the right one the title file"
        )
    return best[0] if best else None


def _as_label_table(path: str, rows: list[Row], index: _Index) -> LabelTable | None:
    width = max((row.width for row in rows), default=0)
    rows = [Row(row.line, (row.cells + [""] * width)[:width]) for row in rows]
    if (column := _naming_column(path, rows, index)) is None:
        return None
    first = next(
        place
        for place, (_, cells) in enumerate(rows)
        if index.candidates(cells[column]) or has_image_suffix(cells[column])
    )
    headers = [row for row in rows[:first] if 2 * sum(map(bool, row.cells)) > width]
    header = max(
        reversed(headers),
        key=lambda row: bool(_FILE_TITLE.search(title(row.cells[column]))),
        default=Row(0, [f"column {place + 1}" for place in range(width)]),
    )
    body = [row for row in rows if row.line > header.line and row.cells != header.cells]
    body = [
        row for row in body if row.cells[column] and (row.width > 1 or row.line >= rows[first].line)
    ]
    if ragged := next((row for row in body if row.width > header.width), None):
        raise ValueError(
            f"{path}: line {ragged.line} has more cells than the header: put quotes round a cell "
            "that holds the separator, or name every column"
        )
    others = [place for place in range(header.width) if place != column]
    return LabelTable(
        path,
        [header.cells[place] for place in others],
        [(line, cells[column], [cells[place] for place in others]) for line, cells in body],
        index,
    )


def outranks_folders(tables: list[LabelTable]) -> bool:
    """Whether these tables are the labels, although the images lie in several folders."""
    folders = {os.path.basename(os.path.dirname(path)) for path in tables[0].images.paths}
    for table in tables:
        columns = zip(*(cells for _, _, cells in table.rows), strict=True)
        if any(set(column) == folders for column in columns):
            return False
    return all(_PART_NAME.search(name.lower()) for name in folders) or any(
        _LABELS_NAME.search(name.lower())
        for table in tables
        if table.titles
        for name in (os.path.basename(table.path), *table.titles)
    )


def read_label_tables(tables: list[LabelTable], request: Request) -> Found:
    index, notes = tables[0].images, request.notes
    entries: dict[str, list[Entry]] = defaultdict(list)
    held: list[Entry] = []
    for table in tables:
        missing = []
        for split, path, name, entry in _entries(table, request.target):
            if path is None:
                missing.append(name)
            elif entry.cells:
                places = table.path, os.path.dirname(path)
                aside = not split and any(names.is_held_out(one, index.root) for one in places)
                (held if aside else entries[split or "train"]).append(entry)
        if missing:
            notes.append(f"{table.path} names {len(missing):,} missing: {names.some(missing, 20)}")
        if not _label_columns(table):
            notes.append(f"{table.path} has no column of labels, and is passed over")
    if held and "train" not in entries:
        entries["train"], held = held, []
    if held:
        notes.append(names.note_on_held_out([entry.path for entry in held]))
    if "train" not in entries and len(entries) == 1:
        entries = {"train": entries.popitem()[1]}
    if "train" not in entries:
        raise ValueError(f"{tables[0].path} labels no training images: add a column of labels")

    task, classes, labels = read_labels(entries, request)
    labelled = {path for by_path in labels.values() for path in by_path}
    labelled |= {entry.path for entry in held}
    inside = os.path.join(index.root, "")
    if rest := [path.removeprefix(inside) for path in index.paths if path not in labelled]:
        notes.append(f"{len(rest):,} without a label, and left out: {names.some(rest, 20)}")
    splits, rule = read_files({key: list(by) for key, by in labels.items()}, index.root, request)
    for split, samples in splits.items():
        values = np.array(list(labels[split].values()))[samples.labels]
        splits[split] = samples._replace(labels=values)
    return Found(splits, rule, task, classes)


def _label_columns(table: LabelTable) -> list[int]:
    """All but the indices. A column titled `name` or `id` is none if its values repeat."""
    return [
        place
        for place, text in enumerate(table.titles)
        if not csvfile.INDEX_TITLE.fullmatch(title(text))
        or (text and 1 < len({cells[place] for *_, cells in table.rows}) <= len(table.rows) / 2)
    ]


def _split_column(table: LabelTable, target: Sequence[str]) -> tuple[int, list[str | None]] | None:
    """The column that gives each row's split, by name or as a flag such as `is_valid`."""
    titles, asked = [title(text) for text in table.titles], {*map(title, target)}
    learns_other = bool(target or {*titles} & {*csvfile.LABEL_TITLES})
    for place, name in enumerate(titles):
        cells = [cells[place] for _, _, cells in table.rows]
        spare = len(titles) > 1 and name not in asked | {*csvfile.LABEL_TITLES}
        titled = _SPLIT_TITLE.fullmatch(name)
        if titled and "train" in map(_split_of_folder, cells):
            return place, [*map(_split_of_folder, cells)]
        words = {*map(title, cells)}
        remarks = words in ({"", "train"}, {"", "valid"})  # a vehicle, or a check's result
        if spare and len(words) > 1 and words <= {"", *names.SPLITS} and not remarks:
            unmarked = None if "train" in map(names.SPLITS.get, words) else "train"
            return place, [names.SPLITS.get(title(cell), unmarked) for cell in cells]
        if spare and len(words) > 1 and titled and titled[2] in ("split", "partition"):
            return place, [*map(_split_of_folder, cells)]  # which refuses codes such as 0, 1 and 2
        flag = spare and _FLAG_TITLE.fullmatch(name)
        if flag and (learns_other or flag[1] not in ("valid", "train")):  # those may be labels
            split = _split_of_folder(flag[1])
            splits = {1: split, 0: "test" if split == "train" else "train", None: None}
            return place, [splits[truth(cell or "0")] for cell in cells]
    return None


def _entries(
    table: LabelTable, target: Sequence[str]
) -> Iterator[tuple[str | None, str | None, str, Entry]]:
    """Each row's split, its file if that exists, the name that it gave, and its cells."""
    root = table.images.root
    own = names.parse(os.path.basename(table.path)).split or _split_of(table.path, root)
    column, splits = _split_column(table, target) or (None, [own] * len(table.rows))
    kept: dict[str, int] = {}
    for i in (i for i in _label_columns(table) if i != column):
        text = table.titles[i]
        kept[f"{text} ({i + 1})" if text in kept else text] = i
    for (line, name, cells), split in zip(table.rows, splits, strict=True):
        path = table.images.find(name, table.path, split)
        place = f"{table.path}: line {line}"
        if column is not None and path and not split:
            raise ValueError(f"{place}: {cells[column]!r} is none of train, val and test")
        entry = Entry(path or "", place, {text: cells[i] for text, i in kept.items()})
        yield split or (path and _split_of(path, root)), path, name, entry
