"""Batch-norm statistics measured for the weights as they are, where the running ones lag."""

import math
from collections.abc import Iterable

import numpy as np

from cnn.core.parameter import Parameter
from cnn.graph.node import Graph
from cnn.models.network import Network
from cnn.run.runner import Runner
from cnn.training.batches import Chunk

SAMPLES = 1024  # their mean is right to 3% of a deviation, even at one value a sample
BATCHES, PIXELS = 20, 1 << 20  # of large images, as many batches as a running mean holds will do
FORGOTTEN = 1e-6  # a running variance starts at 1, and the true one may be 10,000 times less


class Statistics:
    """The running means and variances that follow the training in `graph`."""

    def __init__(self, graph: Graph) -> None:
        self._kept: dict[Parameter, float] = {}  # the share of its value that a step leaves
        self._counters: set[Parameter] = set()
        self._averaged: set[Parameter] = set()  # those without a momentum, which forget nothing
        for node in graph.nodes:
            momentum = node.arguments.get("momentum")
            if node.op != "batch_norm" or not node.arguments["from_batch"]:
                continue
            if "num_batches_tracked" in node.weights:
                self._counters.add(node.weights["num_batches_tracked"])
            for name in ("running_mean", "running_var") * (momentum != 0):
                parameter = node.weights[name]
                self._kept[parameter] = self._kept.get(parameter, 1) * (1 - (momentum or 1))
                self._averaged.update([parameter] * (momentum is None))

    @property
    def parameters(self) -> list[Parameter]:
        return list(self._kept)

    def lag(self, steps: int) -> bool:
        """Whether any still remember what they were `steps` updates ago."""
        return bool(self._averaged) or any(kept**steps > FORGOTTEN for kept in self._kept.values())

    def measure(self, model: Network, chunks: Iterable[Chunk]) -> None:
        """Set them to their means over the first batches. Nothing else in `model` moves on."""
        if not self._kept:
            return
        before = {one: np.array(one.value) for one in (*self._kept, *self._counters)}
        masks, runner, count = model.random_state(), Runner(), 0
        batches = (batch for chunk in chunks for batch in chunk.batches())
        sums = {parameter: np.zeros(parameter.shape) for parameter in self._kept}
        try:
            for done, (inputs, targets) in enumerate(batches, 1):
                for parameter in before:  # from zero, a step leaves its batch's own, scaled
                    parameter.assign(0)
                runner.forward(model, model._inputs(inputs))
                for parameter, kept in self._kept.items():
                    sums[parameter] += parameter.value * (len(targets) / (1 - kept))
                count += len(targets)
                pixels = count * math.prod(model._inputs(inputs)[0].shape[2:])
                if count >= SAMPLES or (done >= BATCHES and pixels >= PIXELS):
                    break
            before |= {parameter: total / count for parameter, total in sums.items()}
        finally:
            model.load_random_state(masks)
            for parameter, value in before.items():
                parameter.assign(value)
