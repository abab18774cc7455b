"""The mean of the weights over the end of a run."""

import copy
import itertools

import numpy as np

from cnn.model import Sequential
from cnn.modelfile import Tensors
from cnn.training.batches import Batches

STATISTICS_BATCHES = 40  # enough for batch norm's usual momentum to forget where it began


def update_mean(mean: Tensors, weights: Tensors, share: float) -> None:
    """Move `mean` by `share` of the way to `weights`."""
    for key, value in weights.items():
        if key in mean and value.dtype.kind == "f":
            mean[key] = np.asarray(mean[key] + np.float32(share) * (value - mean[key]))
        else:
            mean[key] = value


def averaged_model(model: Sequential, mean: Tensors, batches: Batches, epoch: int) -> Sequential:
    """A copy of `model` with the weights `mean`, and batch-norm statistics measured for them."""
    averaged = copy.deepcopy(model)
    averaged.load_state_dict(mean)
    averaged.load_random_state(model.random_state())
    if any(key.endswith("running_mean") for key in mean):
        inputs = (
            chunk.images[start:stop]
            for chunk in batches.chunks(epoch)
            for start, stop in itertools.pairwise(chunk.edges)
        )
        for images in itertools.islice(inputs, STATISTICS_BATCHES):
            averaged.forward(images)
    return averaged
