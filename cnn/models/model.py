"""What a network needs to be a model: what its inputs and outputs mean, its answers, its file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from cnn.core.arrays import Array
from cnn.models.network import Network

if TYPE_CHECKING:
    from cnn.data.pictures import Picture


class Model(Network):
    classes: list[Any] | None = None  # what `predict` returns for each output
    picture: Picture | None = None  # how `predict` fits image files to the input
    input_range: tuple[float, float] | None = None  # of the training inputs

    def _take_inputs_as(self, other: Model) -> None:
        """For a part that begins where `other` does."""
        self.picture, self.input_range = other.picture, other.input_range

    def predict(self, inputs: Any) -> Any:
        """The likeliest class of each input: arrays, paths, bytes or Pillow images."""
        from cnn.models import prediction

        return prediction.predict(self, inputs)

    def predict_proba(self, inputs: Any) -> Array:
        """Each input's probability of every class."""
        from cnn.models import prediction

        return prediction.predict_proba(self, inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file that `cnn.load` reads."""
        from cnn.models import modelfile

        modelfile.save(self, path)
