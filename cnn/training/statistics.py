"""Batch-norm statistics measured for the weights as they are, where the running ones lag."""

import copy
import itertools
from collections import defaultdict
from typing import Any

from cnn.models.sequential import Sequential
from cnn.nn.norm import BatchNorm
from cnn.training.batches import Batches

SAMPLES = 1024  # their mean is right to 3% of a deviation, even at one value a sample
FORGOTTEN = 1e-6  # a running variance starts at 1, and the true one may be 10,000 times less


def lag(model: Sequential, steps: int) -> bool:
    """Whether any running statistics still remember what they were `steps` updates ago."""
    return any((1 - (norm.momentum or 0)) ** steps > FORGOTTEN for norm in _norms(model).values())


def measure(model: Sequential, batches: Batches, epoch: int) -> None:
    """Set the running statistics to their means over the first batches of `epoch`."""
    if not _norms(model):
        return
    probe = copy.deepcopy(model)  # so that the batch counters and dropout's masks do not move on
    norms = _norms(probe)
    for norm in norms.values():
        vars(norm)["momentum"] = 1.0  # fixed for users, but nothing is planned for the copy yet
    inputs = (
        chunk.images[start:stop]
        for chunk in batches.chunks(epoch)
        for start, stop in itertools.pairwise(chunk.edges)
    )
    sums: dict[str, Any] = defaultdict(float)
    count = 0
    for images in inputs:
        probe.forward(images)
        for prefix, name in itertools.product(norms, ("running_mean", "running_var")):
            sums[prefix + name] += len(images) * getattr(norms[prefix], name).astype(float)
        count += len(images)
        if count >= SAMPLES:
            break
    model.load_state_dict(model.state_dict() | {key: sums[key] / count for key in sums})


def _norms(model: Sequential) -> dict[str, BatchNorm]:
    """The batch norms whose statistics follow the training, by the prefix of their keys."""
    return {
        prefix: leaf
        for prefix, leaf in model._leaves()
        if isinstance(leaf, BatchNorm) and not leaf.frozen and leaf.momentum != 0
    }
