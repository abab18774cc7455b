"""Folders of images beside folders of their masks, paired by name."""

import glob
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from cnn.core.arrays import Array
from cnn.data import masks, names, rendering
from cnn.data.decoding import UnreadableError, decode, images_in, opened, read_each
from cnn.data.image_sets import Tiling, account_for, read_files
from cnn.data.pictures import Picture
from cnn.data.rows import collect
from cnn.data.samples import Found, Request

WHOLE_SIDE, TILE_SIDE = 1024, 512
"""Images of one size, up to the first, stay whole. Others are cut into tiles, up to the second."""

_DEPTH = 3
_WORDS = {
    "images": re.compile(r"(jpeg)?images?|imgs?|inputs?|photos?|frames?|scans?|raw|originals?"),
    "masks": re.compile(
        r"masks?|labels?|annotations?|gt|seg|segmentation(s|class)?|targets?|trimaps?"
    ),
}
_MASK_HINT = re.compile(r"mask|label|annot|segmentation|truth|gt")
_FEW_VALUES = 40

Pairs = dict[str, dict[str, str]]  # for each split, the masks by their images


def _words(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFC", name))
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"ground[ _-]?truths?", "gt", name.casefold()))


def _role(folder: str) -> str | None:
    """What a folder holds, by its name: `masks`, `train_img`, `lung_masks`."""
    words = [word for word in _words(os.path.basename(folder)) if not names.parse(word).split]
    if not words:  # train/ beside train_masks/
        return "images" if glob.glob(glob.escape(folder) + "[ _-]*") else None
    if words[-1] in _WORDS:
        return words[-1]
    return next((role for role, word in _WORDS.items() if word.fullmatch("".join(words))), None)


def _folders(folder: str, depth: int) -> Iterator[tuple[str, str]]:
    for subfolder in names.subfolders(folder):
        if os.access(subfolder, os.R_OK | os.X_OK):
            inner = list(_folders(subfolder, depth - 1)) if depth > 1 else []
            role = _role(subfolder) if len(dict(inner)) < 2 else None  # photos/ may hold both
            yield from [(role, subfolder)] if role else inner


def find_pairs(root: str, notes: list[str]) -> Pairs:
    """The pairs in and below a folder; none if it lacks either kind of folder."""
    folders = list(_folders(root, _DEPTH))
    if len({role for role, folder in folders if any(images_in(folder))}) < 2:
        return {}
    found: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for role, folder in folders:
        for path in images_in(folder):
            found[_key(path.removeprefix(root))][role].append(path)
    pairs: Pairs = defaultdict(dict)
    alone: dict[str, list[str]] = defaultdict(list)
    for (split, *_), paths in found.items():
        if len(paths) == 1:
            [(role, lone)] = paths.items()
            alone[role] += lone
        elif several := next((same for same in paths.values() if len(same) > 1), None):
            raise ValueError(f"{several[0]} and {several[1]} pair with the same file: remove one")
        else:
            pairs[split][paths["images"][0]] = paths["masks"][0]
    training = pairs.get("train", {})
    held = [image for image in training if names.is_held_out(os.path.dirname(image), root)]
    if 0 < len(held) < len(training):
        notes.append(names.note_on_held_out(held))
        for image in held:
            del training[image]
    if not pairs:
        raise ValueError(
            f"no mask in {root} is named as an image is, such as {alone['masks'][0]} and "
            f"{alone['images'][0]}: give each pair one name"
        )
    for role, lone in alone.items():
        lacks = "a mask" if role == "images" else "an image"
        notes.append(f"{len(lone):,} without {lacks}, and left out: {names.some(lone, 20)}")
    if "train" not in pairs and len(pairs) > 1:
        raise ValueError(f"{root} has no training images with masks: add train/")
    return pairs if "train" in pairs else {"train": pairs.popitem()[1]}


def _key(path: str) -> tuple[str, ...]:
    """A file's split, and the words of its path that it shares with its partner."""
    folder, name = os.path.split(path)
    splits = [names.parse(word).split for word in _words(folder)]
    words = [word for word in _words(folder) if not names.parse(word).split]
    words += _words(os.path.splitext(name)[0])
    shared = [word for word in words if not any(kind.fullmatch(word) for kind in _WORDS.values())]
    return next(filter(None, splits), "train"), *(
        word for word in shared if word not in ("jpeg", "class")
    )


def refuse_unpaired(root: str) -> None:
    """Images and masks in folders of other names must not be learnt as two classes."""
    folders = names.subfolders(root)
    for folder in folders:
        if not _MASK_HINT.search(os.path.basename(folder).lower()):
            continue
        for mask in itertools.islice(images_in(folder), 1):
            stem = glob.escape(os.path.splitext(os.path.basename(mask))[0])
            others = (glob.escape(other) for other in folders if other != folder)
            namesakes = [path for other in others for path in glob.glob(f"{other}/{stem}.*")]
            if namesakes and _has_few_values(mask) and not _has_few_values(namesakes[0]):
                raise ValueError(
                    f"{folder} seems to hold the masks of {os.path.dirname(namesakes[0])}: name "
                    "the two images and masks or, if they are classes, give --target folder"
                )


def _has_few_values(path: str) -> bool:
    try:
        return len(np.unique(masks.read_mask(path).values)) <= _FEW_VALUES
    except UnreadableError:
        return False


def read_pairs(pairs: Pairs, root: str, request: Request) -> Found:
    if request.image_size:
        raise ValueError("images with masks keep their size: leave image_size out")
    if request.task not in (None, "segmentation", "regression"):
        raise ValueError(f"{root} holds images and masks, which are of no use for {request.task}")
    mask_of = {image: mask for split in pairs.values() for image, mask in split.items()}
    sizes, counted = _survey(mask_of, request)
    files = {key: [image for image in images if image in sizes] for key, images in pairs.items()}
    if not files["train"]:
        raise ValueError(f"no training image and mask can be used: {request.notes[-1]}")
    legend = None if request.task == "regression" else masks.Legend(counted)
    tile = _tile_size([sizes[image] for image in files["train"]])

    def cut(path: str, values: Array) -> Array:
        if values.shape[1:] != sizes[path]:
            raise _unlike(path, values.shape[1:], sizes[path])
        return _tiles(values, tile)

    count = sum(int(np.prod(-(-np.array(size) // tile))) for size in sizes.values())
    splits, rule = read_files(files, root, request, Tiling(tile, count, cut))
    channels = 3 if any(m.coloured or m.palette is not None for m, *_ in counted.values()) else 1
    for split, samples in splits.items():
        paths = [mask_of[files[split][place]] for place in np.unique(samples.labels)]
        count = len(samples.labels)
        if legend:
            parts = (_tiles(legend.indices(masks.read_mask(path)), tile) for path in paths)
            labels = collect(parts, (count, *tile), np.uint8)
        else:
            parts = (_tiles(_read_target(path, channels), tile) for path in paths)
            labels = collect(parts, (count, channels, *tile), np.float32)
        groups = samples.labels if len(paths) < count else None
        splits[split] = samples._replace(labels=labels, groups=groups)
    if legend:
        return Found(splits, rule, "segmentation", legend.classes, legend.palette)
    return Found(splits, rule, "regression")


def _survey(
    mask_of: dict[str, str], request: Request
) -> tuple[dict[str, tuple[int, ...]], dict[str, masks.Count]]:
    """The size of each image that has a usable mask, and each such mask's `count_values`."""
    as_images = request.task == "regression"

    def survey(path: str) -> tuple[tuple[int, ...], masks.Count]:
        mask = masks.read_mask(mask_of[path], fractions=as_images)
        size = mask.values.shape
        with opened(path, path) as image:  # its orientation is known only once it is read
            if sorted(image.size) != sorted(size):
                raise _unlike(path, image.size[::-1], size)
        if as_images:  # its values are many, and only its kind matters
            mask = mask._replace(values=mask.values[:1, :1])
        return size, masks.count_values(mask)

    sizes, counted, errors = {}, {}, []
    for image, result in zip(mask_of, read_each(survey, list(mask_of), 4), strict=True):
        if isinstance(result, UnreadableError):
            errors.append(str(result))
        else:
            sizes[image], counted[mask_of[image]] = result
    account_for(errors, len(mask_of), request.notes)
    return sizes, counted


def _unlike(path: str, *sizes: tuple[int, ...]) -> UnreadableError:
    image, mask = ("×".join(map(str, size)) for size in sizes)
    return UnreadableError(f"{path} is {image}, but its mask is {mask}: give both one size")


def _read_target(path: str, channels: int) -> Array:
    """An image to be learnt, in the values of its file."""
    picture = Picture("native", (channels, 1, 1), "dark")
    return np.asarray(rendering.render(decode(path, picture, path)[0], picture))


def _tile_size(sizes: list[tuple[int, ...]]) -> tuple[int, int]:
    """Nearly all images hold a whole tile."""
    height, width = np.quantile(sizes, 0.1, axis=0, method="lower").tolist()
    side = WHOLE_SIDE if len(set(sizes)) == 1 and max(height, width) <= WHOLE_SIDE else TILE_SIDE
    return min(height, side), min(width, side)


def _tiles(values: Array, tile: tuple[int, int]) -> Array:
    """Tiles that cover the last two axes, overlapping evenly. A smaller image is mirrored out."""
    short = [(0, max(0, side - size)) for side, size in zip(tile, values.shape[-2:], strict=True)]
    if np.any(short):
        values = np.pad(values, [(0, 0)] * (values.ndim - 2) + short, "symmetric")
    tops, lefts = (
        np.linspace(0, size - side, -(-size // side)).astype(int).tolist()
        for side, size in zip(tile, values.shape[-2:], strict=True)
    )
    return np.stack([values[..., y : y + tile[0], x : x + tile[1]] for y in tops for x in lefts])
