"""Finding one handwritten character on a page, and redrawing it as the training set's were.

The paper's brightness is estimated under every pixel, which cancels uneven light. What stands out
from it is ink. The heaviest patch of ink and the patches near it are the glyph.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps

from cnn.data.morphology import Plane, grow, regions, solidity, spread
from cnn.data.pictures import GLYPH_DETAIL, Picture, stroke_width

_LEAST_CONTRAST = 0.08  # of the paper's brightness: fainter marks are stains or show-through
_LEAST_SIZE = 0.02  # of the page's short side: smaller marks are specks
_GRID = 200  # patches are found on a grid of about this many cells along the page
_DRAWING_SIZE = 120  # a smaller glyph is enlarged to this before its strokes are adjusted


def redraw(page: Image.Image, picture: Picture) -> NDArray[np.uint8] | None:
    """The CHW image of the glyph on a grey page, or None if the page is blank."""
    result = np.asarray(page)
    if result.shape == picture.shape[1:] and 0 < (top := int(result.max())) < 128:
        result = np.rint(result * (255 / top)).astype(np.uint8)  # saved with few levels
    if not _is_ready(result, picture):
        glyph = _find(page)
        if glyph is None:
            return None
        result = _place(_match_stroke(glyph, picture.stroke), picture)
        result = result if picture.ink == "light" else 255 - result
    return np.repeat(result[None], picture.shape[0], axis=0)


def _is_ready(pixels: Plane, picture: Picture) -> bool:
    """Whether this is already an image like the training set's, which is best left alone."""
    if pixels.shape != picture.shape[1:]:
        return False
    ink = pixels if picture.ink == "light" else 255 - pixels
    border = _border(ink)
    if 2 * np.count_nonzero(border > 12) > len(border) or ink.max() < 128:
        return False
    size = max(ink[_box(ink > 63)].shape) / min(ink.shape)
    off_centre = np.abs(_centre(ink, picture) / ink.shape - 0.5).max()
    return bool(abs(size / picture.box - 1) < 0.25 and off_centre < 0.08)


def _border(plane: Plane) -> Plane:
    return np.concatenate([plane[0], plane[-1], plane[:, 0], plane[:, -1]])


def _with_margin(page: Image.Image) -> Image.Image:
    """Put paper round a glyph that was cropped close, which would pass for a shadow or a frame."""
    grey = np.asarray(page)
    paper = np.median(_border(grey))
    distance = np.abs(grey - np.float32(paper))
    marks = distance > max(distance.max() / 2, 20)
    height, width = marks.shape
    middle = marks[height // 4 : height - height // 4, width // 4 : width - width // 4]
    tolerance = distance.max() / 8 if paper > grey.mean() else 1  # a table is dark, but not flat
    even_paper = np.mean(_border(distance) <= tolerance) > 0.5
    thin_glyph = middle.any() and not any(map(_is_ruled, (marks, marks.T)))
    if (
        not even_paper
        or not (middle.mean() >= 0.1 or thin_glyph)
        or marks[_box(marks)].size < 0.6 * marks.size
    ):
        return page
    # Strokes enclose paper. A solid shape is a sheet on a table or a shadow, unless it is a 1.
    if _is_solid(marks) and np.ptp(marks.shape) < max(page.size) / 2:
        return page
    return ImageOps.expand(page, max(page.size) // 4, int(paper))


def _find(page: Image.Image) -> Plane | None:
    """The glyph as light ink on black, cut to its box."""
    page = page.reduce(max(1, min(page.size) // GLYPH_DETAIL, max(page.size) // (4 * GLYPH_DETAIL)))
    page = _with_margin(page)
    if min(page.size) >= 100:
        page = page.filter(ImageFilter.GaussianBlur(0.7))  # against sensor noise
    ink, floor = _ink(np.asarray(page), dark=_ink_is_dark(page))
    ruling = _ruling(ink, floor)
    gains = _glyph_gains(ink * (ink > 1.4 * ruling) if ruling else ink, floor)
    if gains is None and ruling:  # a glyph as faint as the lines may still stand between them
        gains = _glyph_gains(ink, floor)
    if gains is None or (ruling and _border(gains).any()):
        return None
    box = _box(gains, margin=2)
    ink, marks = ink[box] * spread(gains[box], 5, np.maximum), gains[box] > 0
    # Faint parts of a stroke become solid, and its edge stays near half of its full darkness.
    solid = np.clip((ink / np.quantile(ink[marks], 0.8) - 0.2) / 0.6, 0, 1)
    glyph: Plane = (255 * solid).astype(np.uint8)
    return glyph


def _darkening(grey: Plane, window: int) -> Plane:
    """How far each pixel is below the paper, for marks narrower than `window`.

    Filling such marks in (a closing) leaves the edges of shadows and of the sheet where they are.
    """
    window = max(window, 2) | 1
    padded = np.pad(grey, window, mode="edge")
    paper = spread(spread(padded, window, np.maximum), window, np.minimum)
    darkening: Plane = paper[window:-window, window:-window] - grey
    return darkening


def _ink_is_dark(page: Image.Image) -> bool:
    """Dark, unless light marks plainly stand out more, as chalk does."""
    page = page.reduce(max(1, max(page.size) // 320))
    grey, window = np.asarray(page), max(page.size) // 4
    coarse = np.pad(np.asarray(page.resize((16, 16), Image.Resampling.NEAREST)), 5, "symmetric")
    median = np.median(sliding_window_view(coarse, (11, 11)), axis=(2, 3)).astype(np.float32)
    above = grey - np.asarray(Image.fromarray(median).resize(page.size, Image.Resampling.BILINEAR))
    # The inside of a dark loop is a light mark too, but it is no lighter than the paper around.
    dark = np.clip(-above, 0, _darkening(grey, window))
    light = np.clip(above, 0, _darkening(255 - grey, window))
    prior = 8 if median[8, 8] < 0.45 * grey.max() else 300
    return bool(np.sum(light**3) <= prior * np.sum(dark**3))


def _ink(grey: Plane, *, dark: bool) -> tuple[Plane, float]:
    """Each pixel's contrast with the paper, from 0 to 1, and the least that is not noise."""
    marked = grey if dark else 255 - grey
    darkening = _darkening(marked, _window(marked))
    bias, noise = _median_and_deviation(darkening)
    paper: Any
    if dark:
        paper = grey + darkening
        brightness = max(float(np.quantile(paper[::4, ::4], 0.9)), 16)
        paper = np.maximum(paper, np.float32(0.6 * brightness))  # a dark table is not paper
    else:
        paper = brightness = max(float(grey.max()), 16)
    ink = (darkening.astype(np.float32) - bias) / paper
    return ink, max(_LEAST_CONTRAST, 6 * noise / brightness)


def _window(grey: Plane) -> int:
    """A window well wider than the strokes, but no more, since that takes shadows for ink."""
    side = max(min(grey.shape), max(grey.shape) // 2)
    step = max(1, side // 320)
    windows = [side // part for part in (32, 16, 8, 4)]
    choices = [_darkening(grey[::step, ::step], window // step) for window in windows]
    noise = _median_and_deviation(choices[-1])[1]
    edges = np.array([_edge_energy(darkening, 3 * noise) for darkening in choices])
    return 2 * int(windows[np.argmax(edges >= 0.7 * edges[-1])])


def _median_and_deviation(plane: Plane) -> tuple[float, float]:
    low, median = np.quantile(plane[::3, ::3], (0.16, 0.5))
    return float(median), max(float(median - low), 0.5)


def _edge_energy(plane: Plane, noise: float) -> float:
    values = plane.astype(np.float32)
    steps = np.abs(values[2:] - values[:-2]), np.abs(values[:, 2:] - values[:, :-2])
    return sum(float(np.square(step[step > noise]).sum()) for step in steps)


def _glyph_gains(ink: Plane, floor: float) -> Plane | None:
    """For each pixel of the glyph, what makes its stroke as dark as the main one. Elsewhere 0."""
    marks = ink > max(floor, 0.33 * float(ink.max()))
    if not marks.any():
        return None
    cell = max(1, max(ink.shape) // _GRID)
    rows, columns = np.nonzero(marks)
    grid = np.zeros([(size - 1) // cell + 1 for size in ink.shape], bool)
    grid[rows // cell, columns // cell] = True
    patch = regions(grid)[rows // cell, columns // cell]
    weight = np.bincount(patch, ink[rows, columns] ** 2)
    places = np.stack([rows, columns], axis=1)
    low, high = -_largest(-places, patch), _largest(places + 1, patch)
    peak = _largest(ink[rows, columns], patch)
    drop = _largest((ink - spread(ink, 7, np.minimum))[rows, columns], patch)

    # What runs off the page is more likely a finger, a shadow or the table.
    cut_off = np.minimum(low, ink.shape - high).min(axis=1) <= cell
    off_centre = np.abs((low + high) / ink.shape - 1).max(axis=1)
    faint, soft = peak < 0.3, (peak < 0.55) & (drop - floor < 0.4 * peak)
    at_the_rim = (cut_off | faint) & (off_centre > 0.8)
    ruling = faint & ((high - low) @ [5, -1] < 0)  # five times as wide as it is high
    doubtful = (soft & cut_off) | at_the_rim | ruling
    score = weight * np.where(cut_off, 0.15, 1) * (1.1 - off_centre**2) * (peak > 1.6 * floor)
    score[doubtful] = 0
    main = int(np.argmax(score))
    if not score[main]:
        return None
    # What is as sharp as the main patch, and nearly as dark, came from the same pen.
    same_pen = (peak > 0.4 * peak[main]) & (drop / peak > 0.7 * drop[main] / peak[main])
    weight[doubtful & ~same_pen] = 0
    marks[rows, columns] = _neighbours(main, weight, low, high, cut_off | doubtful, same_pen)[patch]
    glyph = marks[_box(marks)]
    size = max(glyph.shape) / min(ink.shape)
    speck = max(glyph.shape) < 4 or size < _LEAST_SIZE * (2 if faint[main] else 1)
    dust = glyph.sum() < max(glyph.shape)  # too little ink to draw even one stroke across it
    shadow = soft[main] and size > 0.8 and _is_solid(glyph)
    gains = np.zeros(ink.shape, np.float32)
    gains[rows, columns] = np.where(same_pen, np.maximum(peak[main] / peak, 1), 1)[patch]
    return None if speck or dust or shadow else gains * marks


def _is_ruled(marks: Plane) -> bool:
    """Whether most columns cross more lines than a cut through a character does."""
    return bool(np.median(np.count_nonzero(marks[1:] & ~marks[:-1], axis=0)) >= 4)


def _ruling(ink: Plane, floor: float) -> float:
    """The contrast of a ruled or squared page's lines, or 0 for a plain page."""
    for cuts in (ink[:, ::8], ink[::8].T):
        if _is_ruled(marked := cuts > floor):
            peaks = marked[1:-1] & (cuts[1:-1] > cuts[:-2]) & (cuts[1:-1] >= cuts[2:])
            return float(np.quantile(cuts[1:-1][peaks], 0.6))
    return 0


def _neighbours(
    main: int, weight: Plane, low: Plane, high: Plane, doubtful: Plane, same_pen: Plane
) -> Plane:
    """Which patches go with the main one, given the corners of their boxes: a pen may be lifted."""
    chosen: Plane = np.arange(len(weight)) == main
    length = (high - low).max(axis=1)
    while True:
        start, end = low[chosen].min(axis=0), high[chosen].max(axis=0)
        size = (end - start).max()
        gap = np.maximum(low - end, start - high).max(axis=1)
        reach = size * np.minimum(0.05 + 3 * weight / weight[main], 0.4)  # specks must be close
        stroke = same_pen & (length > 0.25 * size)
        reach[stroke] = 0.55 * np.clip(length[stroke], size, 2 * size)
        modest = ~doubtful | (length < 1.5 * size)
        joins = ~chosen & (weight > 0) & (gap < reach) & modest
        if not joins.any():
            return chosen
        chosen |= joins


def _is_solid(marks: Plane) -> bool:
    return min(solidity(marks), solidity(marks.T)) > 0.85


def _largest(values: Plane, patch: Plane) -> Plane:
    """The largest of `values` in each patch."""
    result = np.full((patch.max() + 1, *values.shape[1:]), values.min())
    np.maximum.at(result, patch, values)
    return result


def _box(marks: Plane, margin: int = 0) -> tuple[slice, ...]:
    spans = (np.flatnonzero(marks.any(axis=axis)) for axis in (1, 0))
    return tuple(slice(max(span[0] - margin, 0), span[-1] + 1 + margin) for span in spans)


def _resize(plane: Plane, scale: float, method: Image.Resampling) -> Plane:
    height, width = (max(1, round(size * scale)) for size in plane.shape)
    return np.asarray(Image.fromarray(plane).resize((width, height), method))


def _match_stroke(glyph: Plane, stroke: float) -> Plane:
    """Thicken or thin strokes that are far from the share `stroke` of the glyph's size."""
    if max(glyph.shape) < _DRAWING_SIZE:
        glyph = _resize(glyph, _DRAWING_SIZE / max(glyph.shape), Image.Resampling.BICUBIC)
    marks = glyph > glyph.max() // 2
    size, width = max(marks[_box(marks)].shape), stroke_width(marks)
    wanted = np.clip(width / size, 0.85 * stroke, 1.3 * stroke)
    radius = round((wanted * size - width) / (2 * (1 - min(wanted, 0.5))))
    changed = grow(np.pad(glyph, abs(radius) + 1), radius)
    return changed if changed.max() > 127 else glyph


def _centre(ink: Plane, picture: Picture) -> Plane:
    """The row and column of the centre of the ink's mass, or of its box."""
    if picture.centre == "box":
        return np.array([(span.start + span.stop - 1) / 2 for span in _box(ink >= ink.max() / 4)])
    profiles = (ink.sum(axis=axis, dtype=float) + 1e-6 for axis in (1, 0))
    centre: Plane = np.array([mass @ np.arange(len(mass)) / mass.sum() for mass in profiles])
    return centre


def _place(glyph: Plane, picture: Picture) -> Plane:
    """Scale the glyph to the training set's box, and centre it."""
    shape = np.array(picture.shape[1:])
    glyph = glyph[_box(glyph > glyph.max() // 3)]
    box = max(1, round(picture.box * shape.min()))
    small = _resize(glyph, box / max(glyph.shape), Image.Resampling.LANCZOS).astype(np.float32)
    small *= 255 / max(small.max(), 1)
    # MNIST puts the centre of mass on pixel 14 of 0 to 27, half a pixel past the middle.
    middle = shape / 2 if picture.centre == "mass" else (shape - 1) / 2
    top, left = np.clip(np.rint(middle - _centre(small, picture)), 0, shape - small.shape).astype(
        int
    )
    result = np.zeros(picture.shape[1:], np.uint8)
    result[top : top + small.shape[0], left : left + small.shape[1]] = np.rint(small)
    return result
