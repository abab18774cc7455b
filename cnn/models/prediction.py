"""A model's answers for arrays, files and pictures, in the user's own classes."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cnn.core.arrays import Array
from cnn.data.layout import unflatten
from cnn.data.pictures import Picture
from cnn.models.sequential import Sequential
from cnn.nn import Dropout, Flatten, Sigmoid, Softmax

if TYPE_CHECKING:
    from cnn.data.inputs import Input

_PICTURES_AT_ONCE = 64
_SCALE_SAMPLE = 1 << 22  # values looked at to tell the scale of an array


class Batch(NamedTuple):
    """Answers for some consecutive inputs. A blank page's probabilities are NaN."""

    names: list[str]
    rows: bool  # whether these are the rows of the one array named, not a picture for each name
    images: Array  # what the network saw
    probabilities: Array
    blank: Array


def predict(model: Sequential, inputs: Any) -> Array:
    """The likeliest class of each input, or None for a blank page."""
    return np.concatenate([labels_of(model, batch) for batch in batches(model, inputs)])


def predict_proba(model: Sequential, inputs: Any) -> Array:
    """Each input's probabilities in the order of `model.classes`; NaN for a blank page."""
    return np.concatenate([batch.probabilities for batch in batches(model, inputs)])


def labels_of(model: Sequential, batch: Batch) -> Array:
    classes = range(batch.probabilities.shape[1]) if model.classes is None else model.classes
    mixed = len({type(label) for label in classes}) > 1
    labels: Array = np.array(classes, object if mixed else None)[batch.probabilities.argmax(axis=1)]
    if batch.blank.any():
        labels = labels.astype(object)
        labels[batch.blank] = None
    return labels


def batches(model: Sequential, inputs: Any) -> Iterator[Batch]:
    """Work through `inputs` in order, holding only a few decoded pictures at a time."""
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "USO":
        inputs = inputs.tolist()
    items = list(inputs) if _is_collection(inputs) else [inputs]
    if not items:
        yield _answer_array(model, np.empty((0, *_input_shape(model)), np.float32), "the input")
    elif all(map(_is_numbers, items)):
        array = np.asarray(items if _is_collection(inputs) else inputs)
        yield _answer_array(model, array, "the input")
    else:
        yield from _answer_sources(model, items)


def _is_collection(inputs: Any) -> bool:
    if isinstance(inputs, str | bytes | bytearray | memoryview | dict) or hasattr(inputs, "read"):
        return False
    if hasattr(inputs, "__array__"):  # of these, only a pandas column of paths is not numbers
        return bool(np.ndim(inputs) == 1 and np.asarray(inputs).dtype.kind in "UO")
    return hasattr(inputs, "__iter__")


def _is_numbers(item: Any) -> bool:
    numbers = hasattr(item, "__array__") or isinstance(item, list | tuple | int | float)
    return numbers and not isinstance(item, str | bytes | os.PathLike)


def _answer_sources(model: Sequential, items: Sequence[Any]) -> Iterator[Batch]:
    from cnn.data.inputs import Input, expand

    found: list[Input] = []
    for index, item in enumerate(items):
        name = f"input {index}"
        if _is_numbers(item):
            found.append(Input(name, np.asarray(item)))
        else:
            found += [_prepared(model, one) for one in expand(item, name, _input_shape(model))]
    for arrays, group in itertools.groupby(found, lambda one: isinstance(one.content, np.ndarray)):
        if arrays:
            yield from (_answer_array(model, np.asarray(one.content), one.name) for one in group)
        else:
            yield from _answer_pictures(model, list(group))


def _prepared(model: Sequential, one: "Input") -> "Input":
    """A data file's pixels at the model's size, as `image_size` made them in training."""
    from cnn.data.decoding import fit_all

    images = one.content
    if not isinstance(images, np.ndarray) or images.dtype != np.uint8:
        return one
    shape = _input_shape(model)
    # Far smaller images are more likely a table of something else, which the model will refuse.
    fits = images.shape[1] in (1, 3) and 4 * min(images.shape[2:]) >= min(shape[-2:])
    if model.picture and fits and images.shape[1:] != shape:
        images = fit_all(images, _picture_rule(model).shape)
    return one._replace(content=as_trained(model, images, one.name))


def _answer_pictures(model: Sequential, inputs: "list[Input]") -> Iterator[Batch]:
    from cnn.data.decoding import read_each, read_picture

    rule = _picture_rule(model)

    def read(one: "Input") -> Array | None:
        assert not isinstance(one.content, np.ndarray)
        return read_picture(one.content, rule, one.name)

    decoded = zip(inputs, read_each(read, inputs), strict=True)
    empty = np.full(rule.shape, 0 if rule.ink == "light" else 255, np.uint8)
    while chunk := list(itertools.islice(decoded, _PICTURES_AT_ONCE)):
        blank = np.array([pixels is None for _, pixels in chunk])
        images = np.stack([empty if pixels is None else pixels for _, pixels in chunk])
        names = [one.name for one, _ in chunk]
        probabilities = _probabilities(model, _on_training_scale(model, images))
        probabilities[blank] = np.nan
        yield Batch(names, False, images, probabilities, blank)


def _input_shape(model: Sequential) -> tuple[int, ...]:
    shape = model.input_shape or (model.picture and model.picture.shape)
    if not shape:
        raise ValueError("the model's input size is unknown: build it with input_shape=(C, H, W)")
    return tuple(shape)


def _picture_rule(model: Sequential) -> Picture:
    shape = _input_shape(model)
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(f"the model takes inputs of shape {shape}, not pictures: give it arrays")
    rule = model.picture or Picture("crop", ink="dark")
    return dataclasses.replace(rule, shape=(shape[0], shape[1], shape[2]))


def _on_training_scale(model: Sequential, pixels: Array) -> Array:
    """Pictures for a model that was trained on floats from 0 to 255, −1 to 1 or the like."""
    low, high = model.input_range or (0, 1)
    if low > -0.05 and high < 1.05:
        return pixels
    low = min(low, 0)
    scaled: Array = pixels * np.float32((high - low) / 255) + np.float32(low)
    return scaled


def _answer_array(model: Sequential, array: Array, name: str) -> Batch:
    if array.dtype != np.uint8 and array.dtype.kind != "f":
        raise TypeError(
            f"{name} has type {array.dtype}: use .astype('uint8') for pixels from 0 to 255, "
            "or .astype('float32') for values on the scale of the training images"
        )
    images = _as_batch(array, model.input_shape)
    if model.input_range is not None and images.size:
        _check_scale(images, model.input_range, name)
    try:
        probabilities = _probabilities(model, images)
    except ValueError as error:
        if model.input_shape in (None, images.shape[1:]):
            raise ValueError(f"{name}: {error}") from None
        raise ValueError(
            f"{name} has shape {array.shape}, but the model takes images of shape "
            f"{model.input_shape}: to have one resized, give it as an image file or a Pillow image"
        ) from None
    return Batch([name], True, images, probabilities, np.zeros(len(images), bool))


def _as_batch(array: Array, shape: tuple[int, ...] | None) -> Array:
    """NCHW from the layouts that can mean only one thing: a lone image, NHW, NHWC or flat rows."""
    if shape is None or array.shape[1:] == tuple(shape):
        return array
    if array.shape == tuple(shape):
        return array[None]
    if len(shape) == 3:
        channels, height, width = shape
        if array.ndim in (1, 2) and array.shape[-1] == math.prod(shape):
            return unflatten(array, shape)
        if array.ndim in (3, 4) and array.shape[-3:] == (height, width, channels):
            return array.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
        if array.ndim in (2, 3) and (1, *array.shape[-2:]) == tuple(shape):
            return array.reshape(-1, *shape)
    return array


def as_trained(model: Sequential, images: Array, name: str) -> Array:
    """Data in which `uint8` may be only a way to store whole numbers, on the model's scale."""
    if model.input_range is None:
        return images
    low, high = model.input_range
    if images.dtype == np.uint8 and low >= 0 and high > 1.5:  # it learnt from undivided values
        images = images.astype(np.float32)
    _check_scale(images, model.input_range, name)
    return images


def _check_scale(images: Array, trained_range: tuple[float, float], name: str) -> None:
    """Refuse what is plainly on another scale. A dark image is inside the range, so it passes."""
    low, high = trained_range
    trained = f"the model was trained on values from {low:.3g} to {high:.3g}"
    reach = max(abs(low), abs(high))
    if images.dtype == np.uint8:
        if reach > 1.5 or low < -0.25:
            raise ValueError(
                f"{name} is uint8, which is divided by 255, but {trained}: "
                "convert it to floats on that scale, as the training images were"
            )
        return
    sample = images[:: max(1, images.size // _SCALE_SAMPLE)]
    least, most = float(sample.min()), float(sample.max())
    seen = f"{name} has values from {least:.3g} to {most:.3g}, but {trained}"
    if not math.isfinite(least + most):
        raise ValueError(f"{name} holds NaN or infinity: mend those images or leave them out")
    if max(most, -least) > 4 * max(reach, 1):
        pixels = low > -0.05 and high < 1.05 and least >= 0 and most <= 256
        remedy = "divide by 255, or pass uint8" if pixels else "scale it as they were"
        raise ValueError(f"{seen}: {remedy}")
    # Noise dips below zero too, but in a normalised image much of the background is there.
    if low >= 0 and np.mean(sample < -0.3 * max(reach, 1)) > 0.25:
        raise ValueError(f"{seen}: undo its normalisation, which the model does itself if needed")
    if high > 100 and 0.9 < most <= 1 and least >= 0 and (sample != np.rint(sample)).any():
        raise ValueError(f"{seen}: multiply by 255")


def _probabilities(model: Sequential, images: Array) -> Array:
    output: Array = model(images)
    if output.ndim < 2 or math.prod(output.shape[2:]) != 1:
        raise ValueError(f"the model's output has shape {output.shape}, not a score for each class")
    output = output.reshape(len(output), output.shape[1])
    if len(broken := np.flatnonzero(np.isnan(output).any(axis=1))):
        raise ValueError(f"the output for image {broken[0]} is NaN: check it, and the weights")
    result = _from_scores(output, _last_layer(model))
    if model.classes is not None and len(model.classes) != result.shape[1]:
        raise ValueError(
            f"the model has {len(model.classes)} classes but {result.shape[1]} outputs"
        )
    return result


def _last_layer(model: Sequential) -> object:
    for layer in reversed(list(model)):
        if not isinstance(layer, Dropout | Flatten):
            return _last_layer(layer) if isinstance(layer, Sequential) else layer
    return None


def _from_scores(output: Array, last: object) -> Array:
    if output.shape[1] == 1:  # one output says how likely the second of two classes is
        second = output if isinstance(last, Sigmoid) else 0.5 + 0.5 * np.tanh(output / 2)
        return np.hstack([1 - second, second])
    if isinstance(last, Softmax | Sigmoid):
        return output
    result: Array = np.exp(output - output.max(axis=1, keepdims=True))
    result /= result.sum(axis=1, keepdims=True)
    return result
