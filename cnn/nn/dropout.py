"""Dropout, of single values or of whole channels."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from cnn.core.arguments import Shape, flag, number
from cnn.core.parameter import Parameter
from cnn.nn.compiled import Compiled
from cnn.plan.builder import Plan, Value

if TYPE_CHECKING:
    from numpy.random import Generator


class Dropout(Compiled):
    """In training, zeroes each value with probability `p` and scales the rest by 1 / (1 - p)."""

    _whole_channels: ClassVar[bool] = False
    _names = ("_stream",)  # (seed, calls so far)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = number("p", p, 0, 1)
        flag("inplace", inplace)

    def _create(self, size: int, rng: Generator) -> dict[str, Parameter]:
        stream = np.array([rng.integers(2**63), 0], np.int64)
        return {"_stream": Parameter(stream, learned=False, stored=False)}

    def _lower(self, plan: Plan, x: Value) -> Value:
        if not plan.training or self.p == 0:
            return x
        key = np.zeros(1, np.int64)
        plan.add_setup(plan.kernels.DrawKey(self._storage("_stream"), key), "key")

        def masked(source: Value, what: str) -> Value:
            target = plan.value(x.shape, source.needs_gradient)
            plan.add(plan.kernels.Dropout(source, target, key, self.p, self._whole_channels), what)
            return target

        y = masked(x, "")
        plan.on_backward(y, lambda dy: plan.send(x, masked(dy, "dx")))
        return y


class Dropout2d(Dropout):
    """Dropout of whole channels of each image."""

    _whole_channels = True

    def output_shape(self, shape: Shape) -> Shape:
        self._check_input(shape, "channels", "height", "width")
        return tuple(shape)
