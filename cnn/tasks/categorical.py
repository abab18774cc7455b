"""What classification and segmentation share: one class out of several, for a sample or a pixel."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.nn import losses
from cnn.tasks.base import Encoder, Lesson, Task, places, sigmoid

IGNORED = -100  # the encoded label that counts for nothing
_UNKNOWN = -1


@dataclass(frozen=True)
class Categorical(Task):
    """Encoded targets are indices into `classes`, or floats that give each class's share.

    A network with one output gives the chance of the second of two classes. `indexed` says that
    the user's integer labels are indices already.
    """

    ignore: Any = None
    indexed: bool = False

    @classmethod
    def of_outputs(cls, count: int, classes: Sequence[Any] | None, **options: Any) -> Self:
        return cls(list(range(max(count, 2)) if classes is None else classes), **options)

    @classmethod
    def learn(cls, lesson: Lesson) -> Self:
        outputs, classes = max(lesson.output_shape[0], 2), lesson.classes
        if classes is None:
            classes = _find_classes(lesson, outputs)
        elif len(set(classes)) < len(classes):
            raise ValueError("classes names a class twice: list each once")
        elif len(classes) > outputs:
            classes = [label for label in classes if label != lesson.ignore]
        one_score = lesson.output_shape[0] == 1 and lesson.loss and lesson.loss.takes_labels
        if len(classes) != outputs or one_score:
            remedy = f"end it with Flatten and a Linear layer of out_features={len(classes)}"
            if lesson.per_pixel:
                remedy = f"end it with a convolution of out_channels={len(classes)}"
            if any(
                isinstance(label, float) and label % 1 for label in lesson.targets.distinct or ()
            ):
                remedy = "to predict numbers, train with cnn.MSELoss()"
            raise ValueError(
                f"the model's output has shape {lesson.output_shape} but there are "
                f"{len(classes)} classes: {remedy}"
            )
        named = lesson.classes == classes or _are_words(classes)
        indexed = named and lesson.targets.dtype.kind in "iu" and not _are_values(lesson, classes)
        return cls(classes, None if lesson.ignore == IGNORED else lesson.ignore, indexed)

    def default_loss(self, output_shape: Shape = (2,)) -> losses.Loss:
        if output_shape[0] == 1:
            return losses.BCELoss() if self.ending == "sigmoid" else losses.BCEWithLogitsLoss()
        return losses.NLLLoss() if self.ending == "log_softmax" else losses.CrossEntropyLoss()

    def encoder(self, output_shape: Shape, classes: Sequence[Any] | None = None) -> Encoder:
        own = self.names(max(output_shape[0], 2))
        classes = own if classes is None and (self.indexed or _are_words(own)) else classes
        pixels = output_shape[1:] if math.prod(output_shape[1:]) > 1 else ()

        def encode(targets: Array) -> Array:
            if _are_shares(targets.shape[1:], targets.dtype, output_shape, own):
                return _as_shares(targets)
            if targets.shape[1:] not in (pixels, (1, *pixels), (*pixels, 1)):
                wanted = f"masks of shape {pixels}" if pixels else "one class a sample"
                raise ValueError(
                    f"labels have shape {targets.shape}, and the model's output {output_shape}: "
                    f"give {wanted}"
                )
            values, inverse = _distinct(targets.reshape(-1, *pixels))
            return np.asarray(self._indices(values, own, classes)[inverse])

        return encode

    def _indices(self, values: list[Any], own: list[Any], given: Sequence[Any] | None) -> Array:
        """The encoded form of each of `values`. None stands for one that does not occur."""
        is_a_class = self.name == "classification" and IGNORED in own
        ignored = (IGNORED if self.ignore is None and not is_a_class else self.ignore, None)
        if given is not None and all(type(value) in (int, type(None)) for value in values):
            wrong = [v for v in values if v not in ignored and not 0 <= v < len(given)]
            if wrong:
                raise ValueError(
                    f"label {wrong[0]} is out of range: with {len(given)} classes, labels are "
                    f"indices from 0 to {len(given) - 1}"
                )
            values = [given[v] if v is not None and 0 <= v < len(given) else v for v in values]
        indices = places(values, own)
        indices[[value in ignored for value in values]] = IGNORED
        if _UNKNOWN in indices:
            raise ValueError(
                f"label {values[indices.tolist().index(_UNKNOWN)]!r} is out of range: the model's "
                f"classes are {reprlib.repr(own)}"
            )
        return indices

    def for_loss(self, encoded: Array, loss: losses.Loss, output_shape: Shape) -> Array:
        # Scores may keep axes of size 1. Masks have their own size, which a crop may have changed.
        lone = tuple(output_shape[1:]) if math.prod(output_shape[1:]) == 1 else ()
        if encoded.dtype.kind != "f":
            if loss.takes_labels:
                return encoded.reshape(*encoded.shape, *lone)
            if encoded.min() < 0:
                raise ValueError(f"{type(loss).__name__} cannot ignore a label: remove those")
            indices = np.arange(max(output_shape[0], 2)).reshape(-1, *[1] * (encoded.ndim - 1))
            encoded = np.asarray(encoded[:, None] == indices, np.float32)
        shares = encoded[:, -output_shape[0] :]
        return shares.reshape(*shares.shape[: 2 if lone else None], *lone)

    def counted(self, encoded: Array) -> Array:
        return np.asarray((hard(encoded) >= 0).reshape(len(encoded), -1).sum(axis=1))

    def probabilities(self, outputs: Array) -> Array:
        if outputs.shape[1] == 1:
            second = outputs if self.ending == "sigmoid" else sigmoid(outputs)
            outputs = np.concatenate([1 - second, second], axis=1)
        elif self.ending not in ("softmax", "sigmoid"):
            outputs = np.exp(outputs - outputs.max(axis=1, keepdims=True))
            outputs /= outputs.sum(axis=1, keepdims=True)
        self.names(outputs.shape[1])
        return outputs

    def decide(self, outputs: Array) -> Array:
        count = len(self.names(max(outputs.shape[1], 2)))
        if outputs.shape[1] == 1:
            best = outputs[:, 0] > (0.5 if self.ending == "sigmoid" else 0)
        else:
            best = outputs.argmax(axis=1)
        return np.asarray(best, np.min_scalar_type(count - 1))

    def decode(self, encoded: Array) -> Array:
        truth = hard(encoded)
        answers = self.answers(np.maximum(truth, 0))
        if (truth < 0).any():
            ignored = np.array(IGNORED if self.ignore is None else self.ignore)
            answers = answers.astype(np.result_type(answers, ignored))
            answers[truth < 0] = ignored
        return answers


def masses(loss: losses.Loss, targets: Array) -> Array:
    """What each sample counts for in the mean of `loss`, from its targets as that takes them."""
    is_mean = getattr(loss, "reduction", None) != "sum"
    if not (is_mean and loss.takes_labels and targets.dtype.kind != "f"):
        return np.ones(len(targets))
    counts = targets >= 0
    if (weights := getattr(loss, "weight", None)) is not None:
        counts = counts * np.take(weights, targets, mode="clip")
    return np.asarray(counts.reshape(len(targets), -1).sum(axis=1))


def hard(encoded: Array) -> Array:
    """Class indices, from either form of encoded targets."""
    return np.asarray(encoded.argmax(axis=1)) if encoded.dtype.kind == "f" else encoded


def _are_words(classes: list[Any]) -> bool:
    """Whether integer labels can only be indices into `classes`."""
    return all(isinstance(name, str) and not name.lstrip("-").isdigit() for name in classes)


def _are_values(lesson: Lesson, classes: list[Any]) -> bool:
    """Whether the labels, such as a mask's 0 and 255, are the `classes` and cannot be indices."""
    only, ignore = lesson.targets.only, lesson.ignore
    return only(*classes, ignore) and not only(*range(len(classes)), ignore)


def _are_shares(shape: Shape, dtype: np.dtype[Any], output_shape: Shape, own: list[Any]) -> bool:
    if output_shape[0] > 1:
        return shape == output_shape
    fits = math.prod(shape) == math.prod(output_shape)
    return fits and dtype.kind == "f" and own == [0, 1] and len(output_shape) == 1


def _as_shares(targets: Array) -> Array:
    shares = targets.astype(np.float32)
    if shares.ndim == 1 or shares.shape[1] == 1:
        shares = np.column_stack([1 - shares, shares])
    if shares.min() < 0 or np.abs(shares.sum(axis=1) - 1).max() > 1e-2:
        raise ValueError(
            f"labels of shape {targets.shape[1:]} must be one-hot, or shares that sum to 1; for "
            "several labels a sample, train with cnn.BCEWithLogitsLoss()"
        )
    return shares


def _distinct(labels: Array) -> tuple[list[Any], Array]:
    """Values, and each label's place among them. Small whole numbers need no sorting."""
    labels = labels.view(np.uint8) if labels.dtype == bool and labels.ndim > 1 else labels
    if labels.dtype.kind in "iu" and 0 <= labels.min() <= labels.max() < 1 << 16:
        counts = np.bincount(labels.reshape(-1).astype(np.intp, copy=False)).tolist()
        return [value if count else None for value, count in enumerate(counts)], labels
    try:
        values, inverse = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise TypeError("labels must be all numbers or all text, with none missing") from error
    return values.tolist(), inverse.reshape(labels.shape)


def _find_classes(lesson: Lesson, outputs: int) -> list[Any]:
    """The sorted distinct labels, or a fuller list where they are too few for the `outputs`."""
    targets, known = lesson.targets, lesson.known
    if known is not None and len(known) != outputs:
        known = None
    chances = targets.distinct is None or targets.only(0, 1) or len(targets.distinct) > 2
    if _are_shares(targets.shape, targets.dtype, lesson.output_shape, [0, 1]) and (
        lesson.output_shape[0] > 1 or chances
    ):
        return list(range(outputs)) if lesson.output_shape[0] == 1 or not known else known
    if targets.distinct is None:
        raise ValueError("the labels have too many values to be classes: try cnn.MSELoss()")
    try:
        every = sorted(targets.distinct)
    except TypeError as error:
        raise TypeError("labels must be all numbers or all text, with none missing") from error
    classes = [label for label in every if label != lesson.ignore]
    if known is not None and set(classes) <= set(known):
        return list(known)  # a trained model keeps the meaning of its outputs
    are_indices = set(classes) <= set(range(outputs))
    if (
        known
        and lesson.known_by_index
        and _are_words(known)
        and are_indices
        and targets.dtype.kind in "iu"
    ):
        return list(known)  # it was given names for them
    if len(classes) < outputs == len(every) and not are_indices:
        return every  # the ignored label has an output of its own
    if len(classes) < outputs and (targets.dtype.kind in "iu" or targets.only(0, 1)):
        return list(range(outputs))
    return classes
