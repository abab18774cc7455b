"""What a network does as a model: it answers in the user's terms, and it has a file."""

import os
from collections.abc import Callable
from typing import Any

from cnn.models.meaning import Meaning


class Model(Meaning):
    def predict(self, inputs: Any, on_error: Callable[[str], object] | None = None) -> Any:
        """The answer for each input: arrays, paths, bytes or Pillow images.

        `on_error` is given a line about each unreadable file, which is then left out.
        """
        from cnn.models import prediction

        return prediction.predict(self, inputs, on_error)

    def predict_proba(self, inputs: Any, on_error: Callable[[str], object] | None = None) -> Any:
        """Each input's probability of every class."""
        from cnn.models import prediction

        return prediction.predict(self, inputs, on_error, probabilities=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file that `cnn.load` reads."""
        from cnn.models import modelfile

        modelfile.save(self, path)
