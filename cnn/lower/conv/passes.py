"""A convolution, and its three passes as a method sees them."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.lower.conv.geometry import Axis, Walk
from cnn.lower.pool import Halving
from cnn.plan.builder import Plan, Value
from cnn_ext import engine

Direction = Literal["y", "dx", "dweight"]


class Cpu(NamedTuple):
    """What the choice of a method needs to know of the kernels that will run it."""

    lanes: int
    panel: int  # the columns of a register tile
    block_tiles: int  # Winograd's weights are read once for so many
    bfloat16: str  # "faster", "native", "emulated" or "missing"
    far_price: int  # a factor for weights from afar: main memory is no quicker for a wider core
    network_bytes: int  # of all the weights that share its cache

    @classmethod
    def of(cls, plan: Plan) -> "Cpu":
        k = plan.kernels
        far = 3 if plan.lanes == 16 and not engine.splits_avx512 else 1
        support = k.bfloat16_support()
        return cls(plan.lanes, k.panel_columns, k.BLOCK_TILES, support, far, plan.weight_bytes)


@dataclass
class Convolution:
    """y = conv(x, weight). `x` and `y` only give sizes: a pool may keep y from being stored.

    A transposed convolution is the same with the names exchanged: its result is this one's dx.
    """

    weight: Parameter
    axes: tuple[Axis, Axis]
    groups: int
    x: Value
    y: Value
    pool: Halving | None = None  # then dy, and what the forward pass stores, are the pool's

    @property
    def taps(self) -> int:
        return self.axes[0].kernel * self.axes[1].kernel

    @property
    def by_tap(self) -> Array:
        """The weights, as [tap][in channel of the group][out channel]."""
        return self.weight.storage.reshape(self.taps, -1, self.weight.storage.shape[-1])

    @property
    def flops(self) -> int:
        return 2 * self.weight.size * math.prod(axis.outputs for axis in self.axes)

    @property
    def only_axis(self) -> int | None:
        """The one that the kernel lies along, if the other is idle."""
        idle = [a.is_idle for a in self.axes]
        return idle.index(False) if sum(idle) == 1 else None

    @property
    def is_plain(self) -> bool:
        return self.groups == 1 and all(axis.stride == axis.dilation == 1 for axis in self.axes)


class Scale(NamedTuple):
    """A factor for each out channel, which a batch norm works out from its `sources`."""

    values: Array
    sources: tuple[Parameter, ...]
    eps: float


@dataclass
class Pass:
    """Reads `source` and writes `target` or, for dweight, reads x and dy from them."""

    conv: Convolution
    direction: Direction
    source: Value
    target: Value
    training: bool
    epilogue: Any = None  # of the kernels, if this pass gives a layer's output
    scale: Scale | None = None

    @property
    def sides(self) -> tuple[Value, Value]:
        """The sizes of `source` and `target`, were there no pool."""
        return (self.conv.y, self.target) if self.direction == "dx" else (self.source, self.conv.y)

    def walks(self) -> list[tuple[Walk, Walk]]:
        """Between them, they visit each pixel of the target once."""
        down, across = self.conv.axes
        if self.direction == "dx":
            return list(itertools.product(down.backward(), across.backward()))
        if self.conv.pool:
            return [(down.paired(), across.paired())]
        return [(down.forward(), across.forward())]

    def needed_walks(self) -> list[tuple[Walk, Walk]]:
        source, may_split = self.sides[0], not self.conv.pool and self.conv.taps <= 9
        return [
            both
            for down, across in self.walks()
            for both in itertools.product(
                down.within(source.height, may_split), across.within(source.width, may_split)
            )
        ]

    def gradient_walks(self) -> tuple[Walk, Walk]:
        """For dweight, with the taps that meet the image or, if there are none, with all."""
        down, across = (
            (met if (met := axis.forward().within(axis.inputs, False)[0]).taps else axis.forward())
            for axis in self.conv.axes
        )
        return down, across

    @property
    def dense(self) -> tuple[Value, Value]:
        """`source` and `target`, with a pool's gradient spread over the whole image."""
        if not self.conv.pool or self.direction == "y":
            return self.source, self.target
        if self.direction == "dx":
            return self.conv.pool.unpool(self.source), self.target
        return self.source, self.conv.pool.unpool(self.target)
