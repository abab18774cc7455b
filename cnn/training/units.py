"""Standardised targets, for a network that answers in the user's units.

Steps go best on targets with a mean of 0 and a deviation of 1. So while they run, the last layer's
weights are rescaled to give such values, and at every other moment they give the user's.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cnn.core.arrays import Array
from cnn.graph.node import Graph, Node
from cnn.models import ends
from cnn.nn.losses import Loss, MSELoss


@dataclass(frozen=True)
class Units:
    """The `mean` and `deviation` of each output, and the layer that gives the outputs."""

    head: Node
    mean: Array
    deviation: Array

    @classmethod
    def of(cls, graph: Graph, mean: Array, deviation: Array) -> "Units | None":
        """None unless the outputs come straight from a layer whose weight and bias learn."""
        head = ends.last_operator(graph, ends.AVERAGES)
        weights, uses = [*head.weights.values()], [*graph.parameters()]
        if head.op not in ("conv", "linear") or any(w.frozen or uses.count(w) > 1 for w in weights):
            return None
        count, bias = ends.output_shape(graph)[0], head.weights.get("bias")
        if bias is None or bias.shape != (count,) or len(mean) not in (1, count):
            return None
        return cls(head, np.asarray(mean), np.asarray(deviation))

    def standardise(self, values: Array) -> Array:
        mean, deviation = (
            _by_output(part, values.ndim - 1) for part in (self.mean, self.deviation)
        )
        return np.asarray((values - mean) / deviation, np.float32)

    def loss_factor(self, loss: Loss) -> float:
        """What turns the loss of standardised values into that of the user's."""
        return float(np.mean(self.deviation ** (2 if isinstance(loss, MSELoss) else 1)))

    def adopt(self, outputs: Array, targets: Array) -> None:
        """Start from whichever reading of the network's `outputs` is nearer to the targets.

        A new network gives values near 0, and a trained one those of the user already.
        """
        wanted = self.standardise(targets)
        if np.abs(outputs - wanted).mean() < np.abs(self.standardise(outputs) - wanted).mean():
            self._rescale(self.deviation, self.mean)

    @contextlib.contextmanager
    def standardised(self) -> Iterator[None]:
        self._rescale(1 / self.deviation, -self.mean / self.deviation)
        try:
            yield
        finally:
            self._rescale(self.deviation, self.mean)

    def _rescale(self, gain: Array, shift: Array) -> None:
        weight, bias = self.head.weights["weight"], self.head.weights["bias"]
        with np.errstate(all="ignore"):  # a run that has diverged is told by its loss
            weight.assign(weight.value * _by_output(gain, weight.value.ndim))
            bias.assign(bias.value * gain + shift)


def _by_output(values: Array, axes: int) -> Array:
    return values.reshape(-1, *[1] * (axes - 1))
