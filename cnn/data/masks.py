"""Masks: images whose values are classes, in greys, a palette or colours."""

from typing import Any, NamedTuple

import numpy as np

from cnn.core.arrays import Array
from cnn.data.decoding import UnreadableError, opened, upright

MAX_CLASSES = 256


class Mask(NamedTuple):
    """`values` are grey levels, indices into `palette`, or colours as 0xRRGGBB."""

    values: Array
    palette: Array | None
    coloured: bool
    lossy: bool

    def colours(self, values: Array) -> Array:
        """Some of its values as 0xRRGGBB."""
        if self.palette is not None:
            return np.asarray(self.palette[values])
        return values if self.coloured else values.astype(np.int32) * 0x010101


def read_mask(path: str, fractions: bool = False) -> Mask:
    """Nothing is blended or corrected. What is transparent is black, unless a palette says."""
    with opened(path, path) as file:
        if file.format == "TIFF" and (pages := getattr(file, "n_frames", 1)) > 1:
            raise UnreadableError(f"{path} is a stack of {pages} pages: save each as its own file")
        image, lossy = upright(file), file.format in ("JPEG", "MPO")
        if image.mode == "P":
            colours = np.zeros((256, 3), np.uint8)
            listed = np.reshape(image.getpalette() or [], (-1, 3))
            colours[: len(listed)] = listed
            return Mask(np.asarray(image), _pack(colours), False, lossy)
        if len(image.getbands()) == 1:
            values = np.asarray(image)
            if values.dtype.kind == "f" and not fractions and (values % 1).any():
                raise UnreadableError(f"{path} holds fractions: give --task regression")
            values = np.asarray(image.convert("L")) if image.mode == "1" else values
            return Mask(
                values if values.dtype == np.uint8 else values.astype(np.int32), None, False, lossy
            )
        rgba = np.asarray(image.convert("RGBA"))
        pixels, solid = rgba[..., :3], _solid(rgba[..., 3])
        if not solid.all():
            # Black on nothing is a drawing too.
            pixels = (pixels if pixels[solid].any() else np.full_like(pixels, 255)) * solid[
                ..., None
            ]
        if (pixels[..., 1:] == pixels[..., :1]).all():
            return Mask(pixels[..., 0].copy(), None, False, lossy)
        return Mask(_pack(pixels), None, True, lossy)


def _solid(alpha: Array) -> Array:
    """A soft edge is cut in the middle, but an area of one opacity is paint."""
    if alpha.min() == 255:
        return alpha > 0
    corner = alpha[:-1, :-1]
    even = (corner == alpha[1:, :-1]) & (corner == alpha[:-1, 1:]) & (corner == alpha[1:, 1:])
    return np.asarray((alpha > alpha.max() // 2) | np.isin(alpha, corner[even & (corner >= 32)]))


def _pack(colours: Array) -> Array:
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return np.asarray(red << 16 | green << 8 | blue)


class Count(NamedTuple):
    """A mask with only its distinct values, and how many pixels and runs of them each has."""

    mask: Mask
    pixels: Array
    runs: Array


def count_values(mask: Mask) -> Count:
    flat = mask.values.ravel()
    # Masks are long runs of one value, so the runs are counted in place of the pixels.
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values, which = np.unique(flat[starts], return_inverse=True)
    pixels = np.bincount(which, np.diff(starts, append=len(flat)))
    return Count(mask._replace(values=values), pixels, np.bincount(which))


class Legend:
    """The classes of a set of masks, from what `count_values` gave for each by its path."""

    def __init__(self, counted: dict[str, Count]) -> None:
        masks, *amounts = zip(*counted.values(), strict=True)
        shown = {
            pair
            for mask in masks
            for pair in zip(mask.values.tolist(), mask.colours(mask.values).tolist(), strict=True)
        }
        greys = all(colour == (colour & 255) * 0x010101 for _, colour in shown)
        # Files that were each given their own palette agree only in their colours.
        agree = len(dict(shown)) == len(shown)
        indexed = agree and all(mask.palette is not None for mask in masks)
        plain = not any(mask.coloured or mask.palette is not None for mask in masks)
        self._by = "value" if indexed or plain else "grey" if greys else "colour"
        keys = np.concatenate([self._keys(mask) for mask in masks])
        self._values, which = np.unique(keys, return_inverse=True)
        counts, runs = (np.bincount(which, np.concatenate(each)) for each in amounts)
        thin = counts < 2 * runs  # such values lie only along edges

        lossy = any(mask.lossy for mask in masks)
        self._smoothed = self._by != "colour" and _are_smoothed(self._values, counts, thin, lossy)
        drawn, areas = not indexed and self._values[-1] > 127, (~thin).sum()
        blurred = drawn and areas >= 2 and thin.sum() > max(8, 2 * areas)
        if self._smoothed:
            self._values = np.array([0, 255])
        elif blurred or len(self._values) > (2 if lossy else MAX_CLASSES):
            worst = max(counted, key=lambda path: len(counted[path].runs))
            raise ValueError(
                f"the masks hold {len(self._values):,} values, {len(counted[worst].runs):,} of "
                f"them in {worst}: save them as PNG with one value for each class, without "
                "smoothing, or give --task regression to learn them as images"
            )
        values = self._values.tolist()
        if values == [0, 1, 255]:
            _refuse_two_scales({path: self._keys(count.mask) for path, count in counted.items()})
        self.classes: list[Any] = [f"#{v:06x}" for v in values] if self._by == "colour" else values
        self.palette = None
        if indexed and not self._smoothed:
            self.palette = [f"#{dict(shown)[value]:06x}" for value in values]

    def _keys(self, mask: Mask) -> Array:
        if self._by == "value":
            return mask.values
        return mask.colours(mask.values) & (255 if self._by == "grey" else 0xFFFFFF)

    def indices(self, mask: Mask) -> Array:
        keys = self._keys(mask)
        if self._smoothed:
            return (keys > 127).view(np.uint8)
        if keys.dtype == np.uint8:
            return np.asarray(np.searchsorted(self._values, range(256)).astype(np.uint8)[keys])
        return np.asarray(np.searchsorted(self._values, keys), np.uint8)


def _are_smoothed(values: Array, counts: Array, thin: Array, lossy: bool) -> bool:
    """Whether these are black and white, blurred at the edges by JPEG or by resizing."""
    if values[0] != 0 or values[-1] != 255:
        return False
    if len(values) >= 5 and thin[1:-1].all() and not thin[-1] and values[-2] >= 128:
        return True
    between = counts[(values >= 32) & (values < 224)].sum()
    light = counts[values >= 224]
    # A few light values, such as 255 for void beside classes from 0 to 20, are no blur.
    blurred = len(light) >= (1 if lossy else 8)
    return bool(blurred and between < min(0.3 * counts.sum(), light.sum()))


def _refuse_two_scales(values: dict[str, Array]) -> None:
    """If 1 and 255 never meet in a file, they are more likely one class than a class and void."""
    ones, whites = ([path for path in values if top in values[path]] for top in (1, 255))
    if not {*ones} & {*whites}:
        raise ValueError(f"{ones[0]} marks with 1, and {whites[0]} with 255: use one value in all")
