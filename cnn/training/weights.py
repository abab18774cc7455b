"""Copies of a model's weights: the latest, and their mean over the end of a run."""

import contextlib
from collections.abc import Iterator

import numpy as np

from cnn.core.arrays import Array
from cnn.models.modelfile import Tensors
from cnn.models.network import Network


class Snapshots:
    """Gives `model.state_dict()`, but copies and checks only what has changed since the last."""

    def __init__(self, model: Network) -> None:
        self._model = model
        self._copies: dict[str, tuple[object, Array, bool]] = {}
        self.finite = True  # whether all of the last one was

    def take(self) -> Tensors:
        old, self._copies = self._copies, {}
        for key, parameter in self._model._named_parameters().items():
            stamp = parameter, parameter.version
            if key in old and old[key][0] == stamp:
                self._copies[key] = old[key]
            elif parameter.stored:
                values = np.array(parameter.value, order="C")
                self._copies[key] = stamp, values, bool(np.isfinite(values).all())
        self.finite = all(finite for _, _, finite in self._copies.values())
        return {key: values for key, (_, values, _) in self._copies.items()}

    def load(self, weights: Tensors) -> None:
        """Give the model `weights`, leaving alone what has them already."""
        current, parameters = self.take(), self._model._named_parameters()
        for key, values in weights.items():
            if values is not current[key]:
                parameters[key].assign(values)

    @contextlib.contextmanager
    def trying(self, weights: Tensors) -> Iterator[None]:
        """The model has `weights` for a while. Without any, it keeps what is done to it."""
        own = self.take() if weights else {}
        self.load(weights)
        try:
            yield
        finally:
            self.load(own)


def update_mean(mean: Tensors, weights: Tensors, share: float) -> None:
    """Move `mean` by `share` of the way to `weights`."""
    for key, value in weights.items():
        if key in mean and value.dtype.kind == "f" and value is not mean[key]:
            mean[key] = np.asarray(mean[key] + np.float32(share) * (value - mean[key]))
        else:
            mean[key] = value
