"""The mean of the weights over the end of a run."""

import copy

import numpy as np

from cnn.models.modelfile import Tensors
from cnn.models.sequential import Sequential


def update_mean(mean: Tensors, weights: Tensors, share: float) -> None:
    """Move `mean` by `share` of the way to `weights`."""
    for key, value in weights.items():
        if key in mean and value.dtype.kind == "f":
            mean[key] = np.asarray(mean[key] + np.float32(share) * (value - mean[key]))
        else:
            mean[key] = value


def averaged_model(model: Sequential, mean: Tensors) -> Sequential:
    """A copy of `model` with the weights `mean`."""
    averaged = copy.deepcopy(model)
    averaged.load_state_dict(mean)
    return averaged
