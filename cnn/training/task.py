"""What a model is to learn: checked samples, their classes, and the form of the targets."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.models.sequential import Sequential
from cnn.models.specs import plain
from cnn.nn import Softmax
from cnn.nn.losses import CrossEntropyLoss, Loss
from cnn.training.recipe import share
from cnn.training.samples import Samples, class_indices, find_classes, value_range


class Task:
    """Training and validation samples. With `classes`, their targets are indices into it."""

    def __init__(
        self,
        model: Sequential,
        loss: Loss,
        data: tuple[Any, Any],
        classes: Sequence[Any] | None,
        validation: Any,
        seed: int,
    ) -> None:
        samples = Samples.of(*data)
        self.input_shape = samples.images.shape[1:]
        model.build(self.input_shape)
        self.output_shape = model.output_shape(self.input_shape)
        self.input_range = value_range(samples.images)
        self.loss = loss
        ends_in_softmax = any(isinstance(leaf, Softmax) for _, leaf in [*model._leaves()][-1:])
        self.softmax_twice = ends_in_softmax and isinstance(loss, CrossEntropyLoss)
        self._sums = loss.config().get("reduction") == "sum"
        self._labels_are_indices = classes is not None
        self.classes: list[Any] | None = None
        if classes is not None:
            self.classes = plain(list(classes))
        elif loss.takes_labels:
            self.classes = find_classes(samples.targets, self.output_shape[0], model.classes)
        if self.classes is not None:
            self._check_outputs(self.classes)
        self.training = self._with_targets(samples)
        self.validation: Samples | None = None
        if isinstance(validation, tuple | list) and len(validation) == 2:
            held = Samples.of(validation[0], validation[1], "validation[0]")
            self._check_like_training(held.images)
            self.validation = self._with_targets(held)
        elif validation is not None:
            share("validation, unless it is (images, labels),", validation)
            by_class = self.classes is not None
            self.training, self.validation = self.training.split(validation, seed, by_class)

    def for_loss(self, targets: Array) -> Array:
        """`targets` as the loss takes them: classes become one-hot rows for one that needs it."""
        if self.classes is None or self.loss.takes_labels:
            return targets
        return np.asarray(targets[:, None] == np.arange(len(self.classes)), np.float32)

    def per_sample(self, loss: Any, count: Any) -> Any:
        """The `loss` of `count` samples as a mean, even where the loss is a sum."""
        return loss / count if self._sums else loss

    def _check_outputs(self, classes: list[Any]) -> None:
        if len(set(classes)) < len(classes):
            raise ValueError("classes names a class twice: list each once")
        if self.output_shape != (len(classes),):
            raise ValueError(
                f"the model's output has shape {self.output_shape} but there are {len(classes)} "
                f"classes: end it with Flatten and a Linear layer of out_features={len(classes)}"
            )

    def _check_like_training(self, images: Array) -> None:
        if images.shape[1:] != self.input_shape:
            raise ValueError(
                f"validation images have shape {images.shape[1:]} and training images "
                f"{self.input_shape}: prepare both in the same way"
            )
        value_range(images, "validation images")

    def _with_targets(self, samples: Samples) -> Samples:
        targets = samples.targets
        if self.classes is not None:
            targets = class_indices(targets, self.classes, self._labels_are_indices)
        elif targets.ndim == 1 and math.prod(self.output_shape) == 1:
            targets = targets.reshape(-1, *self.output_shape)
        if self.classes is None and targets.shape[1:] != self.output_shape:
            raise ValueError(
                f"{type(self.loss).__name__} needs targets shaped like the model's output, "
                f"{self.output_shape} each, not {targets.shape[1:]}; for labels, pass classes="
            )
        return dataclasses.replace(samples, targets=targets)
