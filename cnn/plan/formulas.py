"""One pointwise step, and the tables with which cnn_ext/ops/pointwise.pyx runs several as one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from cnn.plan.rearranging import Window
from cnn_ext.engine import Op, Tensor

if TYPE_CHECKING:
    from cnn_ext.kernels import Kernels

BAND_REALS, BAND_PIXELS = 8192, 16  # a band has at least so many of each
SLOW = (
    "elu",
    "sigmoid",
    "tanh",
    "silu",
    "gelu",
    "gelu_tanh",
    "mish",
    "softplus",
    "exp",
    "log",
    "pow",
)


class Formula(Op):
    """result = function(*operands), at every value of a sample shaped like `like`.

    `function` is a constant of the kernel in lower case, or an activation's with "_gradient".
    It stands in a plan's steps until `fusion` has found it a pass.
    """

    def __init__(
        self,
        function: str,
        operands: Sequence[Window],
        arguments: Sequence[float],
        result: Window,
        like: Tensor,
    ) -> None:
        self.function, self.operands, self.arguments = function, operands, arguments
        self.result, self.like = result, like
        self.extent = like.height * like.width, like.channels

    def overreads(self, window: Window, lanes: int) -> bool:
        last = window.offset + (self.extent[0] - 1) * window.pixel_step
        return (
            last + (self.like.pitch // lanes - 1) * window.vector_step + lanes > window.source.size
        )


def count_bands(like: Tensor) -> int:
    """The runs of pixels that threads share out. They follow the shape alone, as sums must."""
    return max(1, min(like.size // BAND_REALS, like.height * like.width // BAND_PIXELS))


def pointwise(
    kernels: Kernels, dtype: np.dtype[Any], formulas: list[Formula], temporaries: set[Tensor]
) -> Op:
    """One pass. `temporaries` are the results that nothing outside it reads."""
    lanes, like = kernels.lanes, formulas[0].like
    last_reader = {o.source: formula for formula in formulas for o in formula.operands}
    slots: dict[Tensor, int] = {}  # of the temporaries that are alive
    operands: list[Tensor | None] = []
    places, slot_count, flat = [], 0, True
    for formula in formulas:
        if formula.result.source in temporaries:
            slots[formula.result.source] = min(set(range(len(slots) + 1)) - set(slots.values()))
            slot_count = max(slot_count, len(slots))
        for window in *islice(cycle(formula.operands), 3), formula.result:
            source, offset, down, across = window
            if source in slots:
                operands.append(None)
                block = kernels.BLOCK_REALS
                places.append((slots[source] * block, 0, 0, 0, 0, min(like.pitch, block), lanes))
                continue
            if not source.size and not down and (like.pitch == lanes or not across):
                across = 0  # one vector for everything
            elif not window.is_all_of(like, lanes):
                flat = False
            banded = window is formula.result and formula.function.endswith("_pixels")
            operands.append(source)
            places.append((offset, source.size, source.pitch * banded, down, across, down, across))
        slots = {source: slot for source, slot in slots.items() if last_reader[source] != formula}
    with np.errstate(over="ignore"):
        arguments = np.array([(*formula.arguments, 0, 0)[:2] for formula in formulas], dtype)
    names = [formula.function.removesuffix("_gradient") for formula in formulas]
    functions = [
        getattr(kernels, name.upper()) + kernels.GRADIENT * (name != formula.function)
        for name, formula in zip(names, formulas, strict=True)
    ]
    op = kernels.Pointwise(
        np.array(functions, np.intp),
        arguments,
        tuple(operands),
        np.array(places, np.intp),
        like,
        0 if flat else count_bands(like),
        slot_count,
        sum(15 if name in SLOW else 2 for name in names) + 2 * len({*operands} - {None}),
    )
    first, *others = dict.fromkeys(formula.label for formula in formulas)
    op.label = " + ".join([first, *(others if len(others) < 2 else [f"{len(others)} more"])])
    return op
