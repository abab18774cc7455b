"""Where a network looked: how an output falls when a part of its last feature map is hidden.

For a network that ends in a global mean and a linear layer, this is the class activation map.
"""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from cnn.core.arrays import Array
from cnn.models.module import Module
from cnn.nn.tracing import trace_layer

LEAST_SIDE = 4  # of a map that is worth drawing
CELLS = 64


class HeatMaps:
    def __init__(self, model: Module) -> None:
        self._front, self._rest = _cut(model)

    def __call__(self, sample: Array, output: int) -> Array:
        """How much each cell adds to that `output`, on a grid with the axes of the sample."""
        features = self._front(sample[None])
        sides = features.shape[2:]
        grid = [min(side, round(CELLS ** (1 / len(sides)))) for side in sides]
        places = (np.arange(side) * cells // side for side, cells in zip(sides, grid, strict=True))
        cell = np.ravel_multi_index(np.ix_(*places), grid)
        # The last number is no cell's, and so leaves the whole map.
        scores = np.array(
            [self._rest(features * (cell != n)).ravel() for n in range(math.prod(grid) + 1)]
        )
        return np.asarray(scores[-1, output] - scores[:-1, output]).reshape(grid)


def _cut(model: Module) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """The model up to its last map of some size, and the rest. That map may be the input."""
    rank = len(model.input_shape)
    calls = trace_layer(model, [model.input_shape], False)[1].calls
    for call in sorted(calls, key=lambda call: -call.nodes.stop):
        shape = call.outputs[0].shape
        if call.name and len(shape) == rank and min(shape[1:]) >= LEAST_SIDE:
            with contextlib.suppress(ValueError):  # a branch goes round this layer
                return model.up_to(call.name), model.from_after(call.name)
    return np.asarray, model
