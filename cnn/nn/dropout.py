"""Dropout, of single values, of whole channels or of whole samples."""

from typing import Any, ClassVar

from cnn.core.arguments import choice, flag, number
from cnn.nn.compiled import AXES, BuiltIn
from cnn.nn.functions import activation as F


class Dropout(BuiltIn):
    """In training, zeroes each value with probability `p` and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = number("p", p, 0, 1), flag("inplace", inplace)
        self._add_stream()

    def forward(self, x: Any) -> Any:
        return F.dropout(x, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    """Dropout of whole channels of each image."""

    _axes: ClassVar[int] = 2

    def forward(self, x: Any) -> Any:
        self._check_axes(x, *AXES[self._axes])
        return F.dropout2d(x, self.p, self.training, self.inplace)


class Dropout1d(Dropout2d):
    _axes = 1


class StochasticDepth(BuiltIn):
    """Dropout of whole samples, for the body of a residual block."""

    def __init__(self, p: float, mode: str = "row") -> None:
        self.p, self.mode = number("p", p, 0, 1), choice("mode", mode, "row")
        self._add_stream()

    def forward(self, x: Any) -> Any:
        return F.stochastic_depth(x, self.p, self.mode, self.training)
