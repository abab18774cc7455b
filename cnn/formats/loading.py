"""`cnn.load`: a model from any file that holds one."""

import os
from collections.abc import Iterable

from cnn.models import modelfile, specs
from cnn.models.module import Module
from cnn.nn.base import Layer


def load(path: str | os.PathLike[str], layers: Iterable[type[Layer]] = ()) -> Module:
    """Read a model file, a run's folder or an ONNX file. `layers` lists your own layer classes."""
    if os.path.isdir(path := os.path.expanduser(path)):
        path = os.path.join(path, modelfile.RUN_MODEL)
    if path.lower().endswith(".onnx"):
        from cnn.formats import onnx

        return onnx.load(path)
    description, tensors = modelfile.read(path)
    weights = {k: v for k, v in tensors.items() if not k.startswith(modelfile.TRAINING)}
    try:
        model = specs.rebuild_network(description, weights, layers)
        modelfile.annotate(model, description)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error
    return model
