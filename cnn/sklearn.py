"""scikit-learn estimators: a classifier, and a transformer that gives a model's features."""

# ruff: noqa: E402 - `require` must come before the imports that it explains

import copy
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

import cnn.nn as nn
from cnn.core.arguments import Shape, sample_shape, whole_number
from cnn.core.arrays import Array
from cnn.core.extras import require
from cnn.data.rows import blocks
from cnn.formats.loading import load
from cnn.models.ends import last_layer
from cnn.models.module import Module
from cnn.models.sequential import Sequential
from cnn.nn.losses import CrossEntropyLoss
from cnn.nn.optim import AdamW
from cnn.training.recipe import Augmentation
from cnn.training.schedules import OneCycle
from cnn.training.trainer import Trainer

require("sklearn", extra="sklearn")

from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["CNNClassifier", "CNNFeatures"]

MIN_EPOCHS, MAX_EPOCHS, MIN_STEPS = 3, 100, 500  # of a run whose length is not given
SMALLEST_GUESSED_SIDE = 8


class CNNClassifier(ClassifierMixin, BaseEstimator):
    """A small convolutional network that standardises its input and trains with AdamW.

    Args:
        input_shape: One image's (C, H, W), (H, W) or (H, W, C): the order of a flat row's values.
            By default it is taken from X. Rows of 64, 81, 100... values are then square grey
            images, and other rows get no convolutions.
        layers: A list to use in place of the default ones, between the scaling and the output.
        width: Channels of the first default convolution.
        epochs: By default 3, or more on a small set.
        lr: The peak of a one-cycle schedule.
        augment: Such as `[cnn.Shift(1)]`.
        validation: The share to hold out, on which the best epoch is chosen.

    Attributes:
        model_: The trained `cnn.Sequential`, with its scaling and classes.
        history_: What `Trainer.fit` returned.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | None = None,
        *,
        layers: Sequence[nn.Layer] | None = None,
        width: int = 16,
        epochs: int | None = None,
        batch_size: int = 64,
        lr: float = 0.01,
        weight_decay: float = 0.01,
        augment: Sequence[Augmentation] = (),
        validation: float | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.input_shape = input_shape
        self.layers = layers
        self.width = width
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.weight_decay = weight_decay
        self.augment = augment
        self.validation = validation
        self.class_weight = class_weight
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        y = validate_data(self, y=y)
        array = _numbers(self, X)
        layout = _layout(array, self.input_shape)
        images = _images(self, X, array, layout, _channels_first(layout), reset=True)
        check_consistent_length(images, y)
        classes, labels = _encoded(y)
        weights = None
        if self.class_weight is not None:
            weights = compute_class_weight(self.class_weight, classes=classes, y=classes[labels])

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        shape = images.shape[1:]
        model = Sequential(
            _standardiser(images),
            *self._hidden_layers(shape),
            nn.Flatten(),
            nn.Linear(None, len(classes), init="torch"),
            input_shape=shape,
            seed=seed,
        )
        optimizer = AdamW(self.lr, betas=(0.8, 0.95), weight_decay=self.weight_decay)
        steps = -(-len(images) // whole_number("batch_size", self.batch_size))
        enough = min(max(MIN_EPOCHS, -(-MIN_STEPS // steps)), MAX_EPOCHS)
        self.history_ = Trainer(model, optimizer, CrossEntropyLoss(weights)).fit(
            images,
            labels,
            classes=[c if isinstance(c, int | float | str) else str(c) for c in classes.tolist()],
            epochs=enough if self.epochs is None else self.epochs,
            batch_size=self.batch_size,
            validation=self.validation,
            schedule=OneCycle(),
            augment=self.augment,
            progress=bool(self.verbose),
        )
        model.set_task(dataclasses.replace(model.get_task(), indexed=False))  # type: ignore[call-arg]
        if len(layout) == 3:
            rule = model.get_input_rule()
            model.input_rule = dataclasses.replace(rule, interleaved=layout != shape)
        self.model_, self.classes_ = model, classes
        self._layout, self._learnt_pixels = layout, images.dtype == np.uint8
        self._brightest = float(images.max())
        return self

    def predict(self, X: Any) -> Any:
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> Array:
        logits = self._logits(X).astype(np.float64)
        odds: Array = np.exp(logits - logits.max(axis=1, keepdims=True))
        odds /= odds.sum(axis=1, keepdims=True)
        return odds

    def _logits(self, X: Any) -> Array:
        check_is_fitted(self, "model_")
        images = _images(self, X, _numbers(self, X), self._layout, _channels_first(self._layout))
        if images.ndim == 4:
            _refuse_other_pixels(images, self._brightest)
        # Here 200 is 200 in any dtype, but a model divides uint8 by 255.
        if (images.dtype == np.uint8) != self._learnt_pixels:
            images = images / np.float32(255 if self._learnt_pixels else 1)
        return np.asarray(self.model_(images))

    def _hidden_layers(self, shape: Shape) -> list[nn.Layer]:
        if self.layers is not None:
            return copy.deepcopy(list(self.layers))
        layers: list[nn.Layer] = []
        channels = whole_number("width", self.width)
        sides = shape[1:]
        while sides and (len(layers) < 8 or max(sides) > 8):  # two blocks, more for large images
            pool = [2 if side > 4 else 1 for side in sides]
            sides = tuple(side // step for side, step in zip(sides, pool, strict=True))
            layers += [
                nn.Conv2d(None, channels, 3, padding=1, bias=False, init="torch"),
                nn.MaxPool2d(pool),
                nn.BatchNorm2d(None),
                nn.ReLU(),
            ]
            channels = min(2 * channels, 8 * self.width)
        dense = nn.Linear(None, 128, bias=False, init="torch")
        return [*layers, nn.Flatten(), dense, nn.BatchNorm1d(None), nn.ReLU()]


class CNNFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What a model computes on the way to its output, as rows. `fit` learns nothing.

    Args:
        model: A trained `cnn.Module`, or the path of one.
        stop: A layer's name for its output, or a number for that of `model[:stop]`. By default
            the input of the last `Linear` is given.
    """

    def __init__(
        self, model: Module | str | os.PathLike[str], *, stop: int | str | None = None
    ) -> None:
        self.model = model
        self.stop = stop

    def fit(self, X: Any, y: Any = None) -> Self:
        model = self.model
        model = load(model) if isinstance(model, str | os.PathLike) else copy.deepcopy(model)
        if not isinstance(model, Module):
            raise TypeError(
                "model must be a cnn.Module, such as a fitted CNNClassifier's model_, or a "
                f"path, not {type(model).__name__}"
            )
        array = _numbers(self, X)
        shape = model.input_shape or _channels_first(array.shape[1:])
        _images(self, X, array, shape, shape, reset=True)
        model.build(shape)
        interleaved = model.input_rule and model.input_rule.interleaved
        self._layout = (*shape[1:], shape[0]) if interleaved else shape
        self.model_ = _front(model, self.stop)
        self._shape, self._n_features_out = shape, math.prod(self.model_.output_shape(shape))
        return self

    def transform(self, X: Any) -> Array:
        check_is_fitted(self, "model_")
        images = _images(self, X, _numbers(self, X), self._layout, self._shape)
        features: Array = self.model_(self.model_.get_input_rule().prepare(images, "X"))
        return features.reshape(len(images), -1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _front(model: Module, stop: int | str | None) -> Any:
    """The part of `model`, a copy, that `CNNFeatures` runs."""
    if stop is None:
        if (last := last_layer(model.graph())) is None or last.kind != "Linear":
            return model
        # The layers after it stay as they are, so its input is taken from one in its place.
        layer = model.get_submodule(last.name)
        model.set_submodule(last.name, Sequential(nn.Identity(), layer))
        stop = f"{last.name}.0"
    if isinstance(stop, str):
        return model.up_to(stop)
    if not isinstance(model, Sequential):
        raise TypeError(f"stop must be a layer's name for a Module, not {stop!r}")
    return model[: whole_number("stop", stop, -len(model), len(model))]


def _numbers(estimator: BaseEstimator, X: Any) -> Array:
    dtypes = [np.float32, np.uint8]
    array: Array = check_array(X, dtype=dtypes, allow_nd=True, estimator=estimator, input_name="X")
    return array


def _layout(array: Array, input_shape: Sequence[int] | None) -> Shape:
    """The shape in which a flat row holds its values."""
    if input_shape is not None:
        shape = sample_shape("input_shape", input_shape)
    else:
        shape, side = array.shape[1:], math.isqrt(array.shape[1])
        if shape == (side * side,) and side >= SMALLEST_GUESSED_SIDE:
            shape = (side, side)
    if not 1 <= len(shape) <= 3:
        raise ValueError(f"a sample must be a row or an image, but has shape {shape}")
    return shape


def _channels_first(shape: Shape) -> Shape:
    if len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4:
        return shape[2], shape[0], shape[1]
    return (1, *shape) if len(shape) == 2 else shape


def _images(
    estimator: BaseEstimator, X: Any, array: Array, layout: Shape, shape: Shape, reset: bool = False
) -> Array:
    """`array`, which holds `X`, as samples of `shape`. It notes or checks the features of `X`."""
    given = array.shape
    rows = X if array.ndim == 2 else np.empty((0, math.prod(given[1:])))
    validate_data(estimator, rows, reset=reset, skip_check_array=True)
    if given[1:] == (math.prod(shape),):
        array = array.reshape(-1, *layout)
    if array.shape[1:] == shape:
        return array
    if array.shape[1:] == (*shape[1:], shape[0]):
        return np.moveaxis(array, -1, 1)
    if (1, *array.shape[1:]) == shape:
        return array[:, None]
    raise ValueError(
        f"X has shape {given}, but each sample must be an image of shape {shape} or a row of "
        f"{math.prod(shape)} values"
    )


def _refuse_other_pixels(images: Array, trained: float) -> None:
    """Only a mix-up of 0–1 and 0–255: after a scaler, new samples may rightly lie far out."""
    most = float(images.max())
    too_large, too_small = trained <= 1 and most > 16, trained > 100 and 0.9 < most <= 1
    if (too_large or too_small) and too_large == np.array_equal(images, np.rint(images)):
        raise ValueError(
            f"X has values up to {most:.3g}, but fit saw values up to {trained:.3g}: "
            f"{'divide' if too_large else 'multiply'} by 255"
        )


def _encoded(y: Array) -> tuple[Array, Array]:
    """The sorted classes, and each label's place among them."""
    if y.dtype.kind == "f":
        check_classification_targets(y)
    try:
        classes, labels = np.unique(y, return_inverse=True)
    except TypeError as error:
        raise TypeError("the labels in y must be all of one kind, with none missing") from error
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes[0]}: a classifier needs two or more")
    return classes, labels


def _standardiser(images: Array) -> nn.Normalize:
    """Gives each channel, or each column of a table, a mean of 0 and a deviation of 1."""
    axes = (0, *range(2, images.ndim))
    mean = images.mean(axes, np.float64, keepdims=True)
    squares = sum(np.square(block - mean).sum(axes) for block in blocks(images))
    std = np.sqrt(squares * mean.size / images.size)
    std[std <= 1e-7 * np.abs(mean.ravel()) + 1e-36] = 1  # constant, as far as float32 can tell
    unit = 255 if images.dtype == np.uint8 else 1
    return nn.Normalize(mean.ravel() / unit, std / unit)
