"""Reading a set's image files: one size, depth, backdrop and number of channels for them all."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from cnn.core.arrays import Array
from cnn.data import levels, rendering
from cnn.data.decoding import UnreadableError, decode, opened, read_each, upright
from cnn.data.pictures import BACKDROPS, Picture
from cnn.data.rows import blocks, collect
from cnn.data.rule import InputRule
from cnn.data.samples import Request, Samples

DEFAULT_SIZE = 64
"""Images of one size, up to this side, stay as they are. Others are resized to it."""
MOST_UNREADABLE = 0.2
"""The share of a set's files that may be left out."""

_SURVEYED = 128  # files whose headers tell the usual size and depth
_OTHER_DEPTH = "has another depth than the rest"  # so it waits until their scale is known
_FAINT_TINT, _PLAIN_COLOUR = 3, 40  # levels between a pixel's channels


class Tiling(NamedTuple):
    """How images that keep their size are cut into so many `tiles` of one `size`."""

    size: tuple[int, int]
    tiles: int
    cut: Callable[[str, Array], Array]


class _Image(NamedTuple):
    samples: Array
    tint: int
    hidden: list[float] | None  # the share of a transparent drawing that each backdrop would hide


_Reading = tuple[Array, dict[int, _Image], list[str]]


def read_files(
    files: dict[str, list[str]], root: str, request: Request, tiling: Tiling | None = None
) -> tuple[dict[str, Samples], InputRule]:
    """Each split's images, labelled with their files' places in its list; and their rule."""
    files = {split: files[split] for split in sorted(files, key="train".__ne__) if files[split]}
    paths, training = [path for listed in files.values() for path in listed], len(files["train"])
    sizes, depth = _survey(files["train"])
    picture, chosen = _choose_picture(sizes, request, tiling)
    depth = np.uint8 if picture.mode == "glyph" else depth
    if not chosen and depth != np.uint8:
        picture = replace(picture, shape=(1, *picture.shape[1:]))

    rule = request.rule
    if rule and request.keep_depth and depth != np.uint8 and rule.views(depth):
        rule = None
    read_all = functools.partial(_read_all, paths, depth, tiling, not chosen)
    images, read, picture = _read_alike(read_all, training, picture, rule, request)
    tints = [image.tint for index, image in read.items() if index < training]
    if not chosen and images.shape[1] == 3 and _are_grey(tints):
        grey = (len(images), 1, *images.shape[2:])
        images = collect(map(_without_colour, blocks(images)), grey, images.dtype)
    if rule:
        return _by_split(rule.raw_of_set(images, root, files=True), read, files, root), rule
    splits = _by_split(images, read, files, root)
    rule = _rule_of(splits["train"].images, picture, sizes, chosen)
    return splits, rule.scaled_like(request.rule) if request.rule else rule


def _read_alike(
    read_all: Callable[[Picture, InputRule | None], _Reading],
    training: int,
    picture: Picture,
    scale: InputRule | None,
    request: Request,
) -> tuple[Array, dict[int, _Image], Picture]:
    """Reads again where the first `training` files call for another scale or backdrop."""
    images, read, errors = read_all(picture, scale)
    count = sum(len(image.samples) for index, image in read.items() if index < training)
    if count and any(error.endswith(_OTHER_DEPTH) for error in errors):
        scale = InputRule.of(images[:count], images.shape[1:])
        del images
        images, read, errors = read_all(picture, scale)
    account_for(errors, len(read) + len(errors), request.notes)
    trained = [image for index, image in read.items() if index < training]
    if not trained:
        raise ValueError(f"no training image can be read: {errors[0]}")
    hidden = [image.hidden for image in trained if image.hidden]
    if hidden and picture.backdrop is None and not request.rule:
        # White, unless that would hide a drawing.
        best = int(np.maximum(np.max(hidden, axis=0), 0.2).argmin())
        picture = replace(picture, backdrop=BACKDROPS[best])
        if best:
            del images
            images, read, _ = read_all(picture, scale)
    return images, read, picture


def _by_split(
    images: Array, read: dict[int, _Image], files: dict[str, list[str]], root: str
) -> dict[str, Samples]:
    splits, first, inside = {}, 0, os.path.join(root, "")
    owners = np.repeat(list(read), [len(image.samples) for image in read.values()])
    for split, listed in files.items():
        start, end = np.searchsorted(owners, [first, first + len(listed)])
        places, first = owners[start:end] - first, first + len(listed)
        if end > start:
            names = [listed[place].removeprefix(inside) for place in places.tolist()]
            splits[split] = Samples(images[start:end], places, f"the {split} set of {root}", names)
    return splits


def _survey(paths: Sequence[str]) -> tuple[Counter[tuple[int, int]], type[np.generic]]:
    """How many of some evenly spaced files have each height and width, and their usual depth."""
    sizes: Counter[tuple[int, int]] = Counter()
    depths: Counter[type[np.generic]] = Counter({np.uint8: 0})
    for path in paths[:: max(1, len(paths) // _SURVEYED)]:
        try:
            with opened(path, path) as image:
                small = max(image.size) <= DEFAULT_SIZE  # only then does its orientation matter
                depths[rendering.depth_of(image)] += 1
                sizes[upright(image).size[::-1] if small else image.size[::-1]] += 1
        except UnreadableError:
            continue
    return sizes, depths.most_common(1)[0][0]


def _choose_picture(
    sizes: Counter[tuple[int, int]], request: Request, tiling: Tiling | None
) -> tuple[Picture, bool]:
    """The rule to read by, and whether the caller chose it, so that its channels stand."""
    given = request.rule.file_rule() if request.rule else request.picture
    if tiling:
        native = given or Picture("native", (3, 1, 1), "dark")
        return replace(native, mode="native", shape=(native.shape[0], *tiling.size)), bool(given)
    if given:  # without tiles, images of several sizes could not make one array
        return replace(given, mode="stretch") if given.mode == "native" else given, True
    [(usual, count)] = sizes.most_common(1) or [((DEFAULT_SIZE, DEFAULT_SIZE), 0)]
    large = 2 * sum(n for size, n in sizes.items() if max(size) > DEFAULT_SIZE) > sizes.total()
    side = request.image_size or DEFAULT_SIZE
    if request.photos and large:
        shape = (
            (request.photos.shape[0], side, side) if request.image_size else request.photos.shape
        )
        return replace(request.photos, shape=shape), True
    as_is = not (large or request.image_size) and count >= 0.9 * sizes.total()
    return Picture("stretch", (3, *usual) if as_is else (3, side, side), "dark"), False


def _read_all(
    paths: list[str],
    depth: type[np.generic],
    tiling: Tiling | None,
    tints: bool,
    picture: Picture,
    scale: InputRule | None,
) -> _Reading:
    """The samples, what is known of each file that gave some, and what is wrong with the rest."""
    read, errors = {}, []

    def read_one(path: str) -> _Image:
        image, _ = decode(path, picture, path)
        shades = rendering.shades(image) if image.mode == "RGBA" else None
        if (values := rendering.render(image, picture)) is None:
            raise UnreadableError(
                f"{path} is blank to the picture rule, which looks for one written character: "
                "remove it, or use a model for other pictures"
            )
        values = _at_depth(values, depth, scale, path)
        grey = len(values) == 1 or image.mode not in ("RGB", "RGBA")
        return _Image(
            tiling.cut(path, values) if tiling else values[None],
            _tint(values) if tints and not grey else 0,
            None if shades is None else [rendering.share_hidden(shades, b) for b in BACKDROPS],
        )

    def samples() -> Iterator[Array]:
        for index, result in enumerate(read_each(read_one, paths, 4 if tiling else 256)):
            if isinstance(result, UnreadableError):
                errors.append(str(result))
            else:
                yield result.samples
                read[index] = result._replace(samples=np.empty(len(result.samples), bool))

    shape = (tiling.tiles if tiling else len(paths), *picture.shape)
    return collect(samples(), shape, depth), read, errors


def _at_depth(values: Array, depth: type[np.generic], scale: InputRule | None, path: str) -> Array:
    """A file's values at the set's depth and on its `scale`, as `predict` would take them."""
    if depth in (values.dtype, np.uint8) or (scale and scale.views(depth)):
        return levels.at_depth(values, depth)
    if scale is None:
        raise UnreadableError(f"{path} {_OTHER_DEPTH}")
    try:
        [raw] = scale.undo(scale.apply(scale.raw_of_files(values[None], path)))
    except ValueError as error:
        raise UnreadableError(str(error)) from None
    return np.asarray(np.rint(raw).clip(0, 65535) if depth == np.uint16 else raw, depth)


def account_for(errors: list[str], count: int, notes: list[str]) -> None:
    """Note each of `count` files that is left out, unless they are a large share."""
    if len(errors) > max(1, MOST_UNREADABLE * count):
        raise ValueError(f"{len(errors):,} of {count:,} images cannot be read, such as {errors[0]}")
    notes += [f"skipped {error}" for error in errors]


def _tint(pixels: Array) -> int:
    red, green, blue = np.ascontiguousarray(pixels)
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    return int(spread.max())


def _are_grey(tints: list[int]) -> bool:
    """Whether colour is too faint, or in too few files, to be what the classes differ in."""
    tint = np.array(tints)
    return bool(np.mean(tint > _FAINT_TINT) < 0.3 and np.mean(tint > _PLAIN_COLOUR) < 0.01)


def _without_colour(images: Array) -> Array:
    count, _, height, width = images.shape
    strip = Image.fromarray(np.moveaxis(images, 1, 3).reshape(count, -1, 3))
    return np.asarray(strip.convert("L")).reshape(count, 1, height, width)


def _rule_of(
    images: Array, picture: Picture, sizes: Counter[tuple[int, int]], chosen: bool
) -> InputRule:
    rule = InputRule.of(images, images.shape[1:]).conditioned()
    resized = picture.mode != "native" and (chosen or 2 * sizes[images.shape[2:]] <= sizes.total())
    if resized or picture.mode == "native" or not rule.picture:
        picture = replace(picture, shape=images.shape[1:])
    else:
        picture = replace(rule.picture, backdrop=picture.backdrop or rule.picture.backdrop)
    if images.dtype == np.uint8 and picture.mode != "glyph":  # however dark, their white is 255
        rule = replace(rule, bounds=(0, 255), white=(255,))
    return replace(rule, picture=picture, resized=resized)
