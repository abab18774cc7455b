"""The types that the other files share."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Gradients = tuple[Array, ...]  # one for each array that an operator was given
Result = tuple[Array, Callable[[Array], Gradients]]  # the output, and the backward pass
Sizes = Sequence[int]  # a number for each spatial axis
Padding = Sequence[tuple[int, int]]  # (before, after) for each axis
