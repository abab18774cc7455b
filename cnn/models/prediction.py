"""A model's answers for arrays, files and pictures, in the user's own terms."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arrays import Array, as_batches
from cnn.data.inputs import Inputs, read_inputs
from cnn.models import ends
from cnn.models.meaning import Meaning
from cnn.models.tiling import Tiler, resized
from cnn.tasks import Task

OUTPUTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Batch:
    """What the model made of some consecutive inputs."""

    names: list[str]
    rows: bool  # whether these are the rows of the one array named, not a picture for each name
    images: Array  # what the network saw
    blank: Array  # which are pages with nothing on them
    errors: list[str]  # a line for each unreadable file among them, which has no place above
    task: Task
    outputs: Array | None  # unless they are image-shaped
    results: Array  # decided by the task, or else probabilities
    first_row: int = 0  # a large array comes in several parts

    @property
    def answers(self) -> Array:
        """None stands for a blank page."""
        answers = self.task.answers(self.results)
        if self.blank.any() and answers.dtype.kind != "f":
            answers = answers.astype(object)
        return _blanked(answers, self.blank)

    @property
    def records(self) -> list[dict[str, Any]]:
        """Each answer as plain data. A blank page's values are None."""
        records = self.task.records(self.outputs, self.results)
        pairs = zip(records, self.blank, strict=True)
        return [dict.fromkeys(record) if blank else record for record, blank in pairs]


def predict(
    model: Meaning,
    inputs: Any,
    on_error: Callable[[str], object] | None = None,
    probabilities: bool = False,
) -> Any:
    """One array or, for masks and images of several sizes, a list."""
    parts = []
    for batch in batches(model, inputs, on_error is not None, probabilities):
        for error in batch.errors:
            assert on_error is not None
            on_error(error)
        parts.append(_blanked(batch.results, batch.blank) if probabilities else batch.answers)
    parts = [part for part in parts if len(part)] or parts[:1]
    if len({part.shape[1:] for part in parts}) > 1:
        return [answer for part in parts for answer in part]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def batches(
    model: Meaning, inputs: Any, skip_unreadable: bool = False, probabilities: bool = False
) -> Iterator[Batch]:
    """Work through `inputs` in order, holding only a few decoded pictures at a time."""
    if len(several := model._inputs(inputs)) > 1:
        arrays: Any = (*as_batches(several),)
        blank = np.zeros(len(arrays[0]), bool)
        yield from _answer(model, Inputs(["the input"], True, arrays, blank, [], []), probabilities)
        return
    for found in read_inputs(model.get_input_rule(), inputs, skip_unreadable):
        yield from _answer(model, found, probabilities)


def _answer(model: Meaning, found: Inputs, probabilities: bool) -> Iterator[Batch]:
    names, images, blank = found.names, found.images, found.blank
    if model.input_shape is None:
        if getattr(images, "ndim", 2) < 2:
            raise ValueError("the model's input size is unknown: give it input_shape=(C, H, W)")
        model.graph(*(x.shape[1:] for x in (images if isinstance(images, tuple) else [images])))
    task, shape = model.get_task(), ends.ending(model)[0]
    finish = task.probabilities if probabilities else task.decide

    def checked(outputs: Array) -> Array:
        if np.isnan(outputs).any():
            row = np.isnan(outputs).reshape(len(outputs), -1).any(axis=1).argmax()
            where = f"image {found.first_row + row} of {names[0]}" if found.rows else names[row]
            raise ValueError(f"the output for {where} is NaN: check it, and the weights")
        return finish(outputs)

    per_pixel = math.prod(shape[1:]) > 1
    stretched = not found.rows and model.picture is not None and model.picture.mode == "stretch"
    if per_pixel and stretched and len(shape) == 3 and len(images):  # back to each file's size
        zoom = max(1, shape[1] // images.shape[2])
        for index, (output, size) in enumerate(zip(_run(model, found), found.sizes, strict=True)):
            one, errors = slice(index, index + 1), found.errors * (index == 0)
            results = resized(output, (size[0] * zoom, size[1] * zoom), checked)
            yield Batch(names[one], False, images[one], blank[one], errors, task, None, results)
        return
    count = max(1, OUTPUTS_AT_ONCE // math.prod(shape))
    if found.rows and len(blank) > count and not isinstance(images, tuple):
        for start in range(0, len(blank), count):
            rows, first = slice(start, start + count), found.first_row + start
            part = found._replace(images=images[rows], blank=blank[rows], first_row=first)
            yield from _answer(model, part, probabilities)
        return
    outputs = None if per_pixel else _run(model, found)
    results = _run(model, found, checked) if outputs is None else checked(outputs)
    yield Batch(
        names, found.rows, images, blank, found.errors, task, outputs, results, found.first_row
    )


def _run(model: Meaning, found: Inputs, finish: Callable[[Array], Array] = np.asarray) -> Array:
    tiler, images = Tiler(model), found.images
    if not isinstance(images, tuple) and images.shape[1:] != model.input_shape:
        try:
            tiler.output_shape([images.shape[1:]])
        except ValueError:
            raise ValueError(
                f"{found.names[0]} has shape {images.shape}, but the model takes images of shape "
                f"{model.input_shape}: to have one resized, give it as an image file or a Pillow "
                "image"
            ) from None
    return tiler(images, finish)


def _blanked(values: Array, blank: Array) -> Array:
    if blank.any():
        values[blank] = None if values.dtype == object else np.nan
    return values
