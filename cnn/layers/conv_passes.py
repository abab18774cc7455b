"""The three passes of a convolution, done directly or by Winograd's method."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cnn.arrays import Array
from cnn.parameter import Parameter
from cnn.plan.builder import Plan, Value

WINOGRAD_CHANNELS = 16  # with fewer, the transforms cost about what they save


class Walk(NamedTuple):
    """Position i of `count` reads at i * step + each offset, and writes at first + i * stride."""

    count: int  # type: ignore[assignment]
    step: int
    taps: Sequence[int]
    offsets: Sequence[int]
    first: int = 0
    stride: int = 1


class Axis(NamedTuple):
    """The height or the width of a convolution. `before` is the padding at the top or left."""

    inputs: int
    outputs: int
    kernel: int
    stride: int
    dilation: int
    before: int

    def forward(self) -> Walk:
        taps = range(self.kernel)
        return Walk(
            self.outputs, self.stride, taps, [t * self.dilation - self.before for t in taps]
        )

    def backward(self) -> Iterator[Walk]:
        """Inputs that are `stride` apart meet the same taps, so each such set is one walk."""
        for first in range(min(self.stride, self.inputs)):
            back = {tap: first + self.before - tap * self.dilation for tap in range(self.kernel)}
            taps = [tap for tap in reversed(back) if back[tap] % self.stride == 0]
            offsets = [back[tap] // self.stride for tap in taps]
            count = len(range(first, self.inputs, self.stride))
            yield Walk(count, 1, taps, offsets, first, self.stride)


@dataclass
class Direct:
    plan: Plan
    weight: Parameter
    axes: tuple[Axis, Axis]
    groups: int
    flops: int

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    def forward(
        self, x: Value, y: Value, scale: Array | None, bias: Array | None, relu: bool
    ) -> None:
        down, across = (axis.forward() for axis in self.axes)
        packed = self.pack(self.plan.kernels.PackWeights, down, across, False, scale)
        op = self.plan.kernels.Correlate(
            x, y, down, across, self.groups, self.depthwise, packed, bias, relu
        )
        self.plan.add(op, "", self.flops)

    def input_gradient(self, dy: Value, dx: Value) -> None:
        taps = self.axes[0].kernel * self.axes[1].kernel
        for down, across in itertools.product(*(axis.backward() for axis in self.axes)):
            packed = self.pack(self.plan.kernels.PackWeights, down, across, not self.depthwise)
            op = self.plan.kernels.Correlate(
                dy, dx, down, across, self.groups, self.depthwise, packed, None, False
            )
            self.plan.add(op, "dx", self.flops * len(down.taps) * len(across.taps) / taps)

    def weight_gradient(self, x: Value, dy: Value) -> None:
        walks = [axis.forward() for axis in self.axes]
        op = self.plan.kernels.ConvWeightGradient(x, dy, *walks, self.groups, self.depthwise)
        self.plan.add_sums(op, self.weight, "dweight", self.flops)

    def pack(
        self, packer: Any, down: Walk, across: Walk, transposed: bool, scale: Array | None = None
    ) -> Array:
        op = packer(
            self.weight.storage.reshape(-1, *self.weight.storage.shape[2:]),
            self.weight.shape[0],
            1 if self.depthwise else self.groups,
            [row * self.axes[1].kernel + column for row in down.taps for column in across.taps],
            transposed,
            scale,
            self.plan.zeros,
        )
        self.plan.add_setup(op, "pack", packing=True)
        packed: Array = op.packed
        return packed


class Winograd(Direct):
    def forward(
        self, x: Value, y: Value, scale: Array | None, bias: Array | None, relu: bool
    ) -> None:
        self._correlate(x, y, [axis.forward() for axis in self.axes], "", scale, bias, relu)

    def input_gradient(self, dy: Value, dx: Value) -> None:
        self._correlate(dy, dx, [next(axis.backward()) for axis in self.axes], "dx ")

    def weight_gradient(self, x: Value, dy: Value) -> None:
        padding = [axis.before for axis in self.axes]
        op = self.plan.kernels.WinogradWeightGradient(x, dy, *padding, self.plan.zeros)
        self.plan.add_sums(op, self.weight, "dweight (Winograd)", self.flops)

    def _correlate(
        self,
        source: Value,
        target: Value,
        walks: list[Walk],
        what: str,
        scale: Array | None = None,
        bias: Array | None = None,
        relu: bool = False,
    ) -> None:
        kernels, (down, across) = self.plan.kernels, walks
        packed = self.pack(kernels.WinogradWeights, down, across, bool(what), scale)
        padding = -down.offsets[0], -across.offsets[0]
        op = kernels.WinogradCorrelate(
            source, target, *padding, packed, bias, relu, self.plan.zeros
        )
        self.plan.add(op, f"{what}(Winograd)", self.flops)


def choose_passes(
    plan: Plan, weight: Parameter, axes: tuple[Axis, Axis], groups: int, flops: int
) -> Direct:
    method = Winograd if groups == 1 and _winograd_pays(plan.batch, weight, axes) else Direct
    return method(plan, weight, axes, groups, flops)


def _winograd_pays(batch: int, weight: Parameter, axes: tuple[Axis, Axis]) -> bool:
    """Compares cycles per vector of weights. Winograd's are four times as many to fetch."""
    outputs, inputs = weight.shape[:2]
    if min(outputs, inputs) < WINOGRAD_CHANNELS or any(
        (axis.kernel, axis.stride, axis.dilation) != (3, 1, 1) for axis in axes
    ):
        return False
    height, width = axes[0].outputs, axes[1].outputs
    tiles = batch * -(-height // 4) * -(-width // 4)
    return tiles * (20 + 120 / inputs + 120 / outputs) + 120 < 4.8 * batch * height * width
