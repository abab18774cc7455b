"""Whatever is given to `predict`, as the network should see it."""

import errno
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cnn.core.arrays import Array
from cnn.data import names
from cnn.data.pictures import Picture
from cnn.data.rows import blocks, guarded
from cnn.data.rule import InputRule

if TYPE_CHECKING:
    from cnn.data.decoding import Source
    from cnn.data.search import Parts

_PICTURES_AT_ONCE = 64
_NATIVE_PICTURES_AT_ONCE = 2  # these may be of any size


class Inputs(NamedTuple):
    """Some consecutive inputs, of one shape."""

    names: list[str]
    rows: bool  # whether these are rows of the one array named, not a picture for each name
    images: Array
    blank: Array  # which are pages with no glyph on them
    sizes: list[tuple[int, int]]  # each one's height and width before it was resized
    errors: list[str]  # a line for each file that was left out
    first_row: int = 0  # a large array comes in several parts


class _Item(NamedTuple):
    name: str
    content: "Source | Array | Exception"
    stored: bool = False  # whether it is the array of a data file


def read_inputs(rule: InputRule, inputs: Any, skip_unreadable: bool = False) -> Iterator[Inputs]:
    """Work through arrays, paths, bytes, open files and Pillow images, a few at a time.

    With `skip_unreadable`, bad files are listed in `errors`, possibly beside no images at all.
    """
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "USO":
        inputs = inputs.tolist()
    many = _is_collection(inputs)
    given = list(inputs) if many else [inputs]
    if not given:
        yield from _read_array(rule, _Item("the input", _no_images(rule)))
    elif all(map(_is_numbers, given)):
        yield from _read_array(rule, _Item("the input", np.asanyarray(given if many else inputs)))
    else:
        items: list[_Item] = []
        for index, one in enumerate(given):
            try:
                items += _expand(one, f"input {index}", rule)
            except (OSError, ValueError) as error:
                if not skip_unreadable:
                    raise
                items.append(_Item(str(one), error))
        for arrays, run in itertools.groupby(items, lambda i: isinstance(i.content, np.ndarray)):
            if arrays:
                for item in run:
                    yield from _read_array(rule, item)
            else:
                yield from _read_pictures(rule, list(run), skip_unreadable)


def _is_collection(inputs: Any) -> bool:
    if isinstance(inputs, str | bytes | bytearray | memoryview | dict) or hasattr(inputs, "read"):
        return False
    if hasattr(inputs, "__array__"):  # of these, only a pandas column of paths is not numbers
        return bool(np.ndim(inputs) == 1 and np.asarray(inputs).dtype.kind in "UO")
    return hasattr(inputs, "__iter__")


def _is_numbers(item: Any) -> bool:
    numbers = hasattr(item, "__array__") or isinstance(item, list | tuple | int | float)
    return numbers and not isinstance(item, str | bytes | os.PathLike)


def _no_images(rule: InputRule) -> Array:
    return np.empty((0, *rule.shape), np.float32)


def _expand(item: Any, name: str, rule: InputRule) -> Iterator[_Item]:
    """The inputs that an item stands for. A path is its own name."""
    from PIL import Image

    from cnn.data.decoding import opened

    if _is_numbers(item):
        yield _Item(name, np.asanyarray(item))
    elif isinstance(item, Image.Image):
        with opened(item, name):
            item.load()  # here, since a lazy image that is given twice would meet two threads
        yield _Item(name, item)
    elif isinstance(item, bytes | bytearray | memoryview):
        yield _Item(name, bytes(item))
    elif isinstance(item, str | os.PathLike):
        yield from _expand_path(os.path.expanduser(os.fsdecode(item)), rule)
    elif hasattr(item, "read") and isinstance(content := item.read(), bytes):
        yield _Item(name, content)
    else:
        raise TypeError(
            f"{name} has type {type(item).__name__}: give an array, a path, the bytes of an "
            "image file or a Pillow image"
        )


def _expand_path(path: str, rule: InputRule) -> Iterator[_Item]:
    from cnn.data import search
    from cnn.data.decoding import images_in, is_image

    if os.path.isdir(path):
        if files := list(images_in(path)):
            yield from (_Item(file, file) for file in files)
        else:
            yield _stored(search.parts_in_folder(path, text=len(rule.shape) == 2), path, rule)
    elif not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", path)
    elif not os.path.isfile(path):  # a pipe can be read only once
        with open(path, "rb") as pipe:
            yield _Item(path, pipe.read())
    elif not is_image(path) and (format := search.format_of(path)):
        yield _stored(search.parts_in_file(path, format), path, rule)
    else:
        yield _Item(path, path)


def _stored(parts: "Parts", path: str, rule: InputRule) -> _Item:
    """A data set's test images, or else the only ones that it has."""
    from cnn.data.stored import read_unlabelled

    for split in ("test", None, "train", "validation"):
        if part := parts.get((split, "images")):
            return _Item(part.path, read_unlabelled(part, rule), stored=True)
    raise ValueError(f"{path} holds no images: give image files, or IDX, CSV, .npz or .npy images")


def _read_array(rule: InputRule, item: _Item) -> Iterator[Inputs]:
    assert isinstance(item.content, np.ndarray)
    array, done = rule.arrange(item.content), 0
    *_, height, width = 1, 1, *array.shape[2:]
    size = height, width
    # Far smaller images are more likely a table of something else, which the model will refuse.
    resize = item.stored and rule.picture and 4 * min(size) >= min(rule.shape[-2:])
    for part in [array] if guarded(array) is array else blocks(array):
        images = rule.prepare(rule.resize(part) if resize else part, item.name)
        count = len(images)
        yield Inputs([item.name], True, images, np.zeros(count, bool), [size] * count, [], done)
        done += count


def _read_pictures(rule: InputRule, items: Sequence[_Item], skip: bool) -> Iterator[Inputs]:
    from cnn.data.decoding import UnreadableError, decode, read_each
    from cnn.data.rendering import render

    failed = all(isinstance(item.content, Exception) for item in items)
    picture = Picture() if failed else rule.file_rule()  # a model of signals has none
    paper = np.full(picture.shape, 0 if picture.ink == "light" else 255, np.uint8)

    def read(item: _Item) -> Inputs:
        assert not isinstance(item.content, np.ndarray)
        try:
            if isinstance(item.content, OSError):
                raise ValueError(f"{item.name}: {item.content.strerror or item.content}")
            if isinstance(item.content, Exception):
                raise item.content
            image, size = decode(item.content, picture, item.name)
            values = render(image, picture)
            raw = rule.raw_of_files((paper if values is None else values)[None], item.name)
        except ValueError as error:
            raise UnreadableError(names.printable(str(error))) from None
        return Inputs([item.name], False, rule.apply(raw), np.array([values is None]), [size], [])

    at_once = _NATIVE_PICTURES_AT_ONCE if picture.mode == "native" else _PICTURES_AT_ONCE
    results = read_each(read, items, at_once)
    while chunk := list(itertools.islice(results, at_once)):
        if errors := [result for result in chunk if isinstance(result, UnreadableError)]:
            if not skip:
                results.close()
                raise errors[0]
            yield Inputs([], False, _no_images(rule), np.zeros(0, bool), [], [*map(str, errors)])
        good = (result for result in chunk if isinstance(result, Inputs))
        for _, run in itertools.groupby(good, lambda one: (one.images.shape, one.images.dtype)):
            labels, _, images, blank, sizes, *_ = zip(*run, strict=True)
            joined = np.concatenate(images), np.concatenate(blank)
            yield Inputs([one for [one] in labels], False, *joined, [one for [one] in sizes], [])
