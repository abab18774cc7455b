"""The three passes of a convolution, each by the method that suits its shape."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cnn.arrays import Array
from cnn.parameter import Parameter
from cnn.plan.builder import Plan, Value


@dataclass(frozen=True)
class Walk:
    """Position i of `count` reads at i * step + each offset, and writes at first + i * stride."""

    count: int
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
class Passes:
    plan: Plan
    weight: Parameter
    axes: tuple[Axis, Axis]
    groups: int
    flops: int

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def _is_plain(self) -> bool:
        return self.groups == 1 and all(a.stride == a.dilation == 1 for a in self.axes)

    @property
    def _taps_count(self) -> int:
        return math.prod(self.weight.shape[2:])

    def forward(
        self, x: Value, y: Value, scale: Array | None, bias: Array | None, relu: bool
    ) -> None:
        bias = self.plan.zeros(y.pitch) if bias is None else bias
        down, across = (axis.forward() for axis in self.axes)
        self._correlate(x, y, down, across, scale, bias, relu)

    def input_gradient(self, dy: Value, dx: Value) -> None:
        strides = self.axes[0].stride * self.axes[1].stride
        if self._scatter_cycles(dy, dx) < min(
            self._winograd_cycles(dy, dx), self._direct_cycles(dy, dx) / strides
        ):
            matrix = self.weight.storage.reshape(1, -1, self.weight.storage.shape[-1])
            packed = pack_transposed(self.plan, matrix, dy.channels)
            walks = [axis.forward() for axis in self.axes]
            op = self.plan.kernels.ScatterGradient(dy, dx, *walks, packed)
            self.plan.add(op, "dx (scattered)", self.flops)
            return
        for down, across in itertools.product(*(axis.backward() for axis in self.axes)):
            self._correlate(dy, dx, down, across)

    def weight_gradient(self, x: Value, dy: Value) -> None:
        plan, kernels = self.plan, self.plan.kernels
        down, across = (axis.forward() for axis in self.axes)
        if self.depthwise:
            op = kernels.DepthwiseWeightGradient(x, dy, down, across)
            plan.add_sums(op, self.weight, "dweight", self.flops)
            return
        if self._winograd_pays(x, dy):
            op = kernels.WinogradWeightGradient(x, dy, *_patch(down, across), plan.zeros)
            plan.add_sums(op, self.weight, "dweight (Winograd)", self.flops)
            return
        kernel = (
            kernels.StripWeightGradient if self._strips_pay(x, dy) else kernels.ConvWeightGradient
        )
        plan.add_sums(kernel(x, dy, down, across, self.groups), self.weight, "dweight", self.flops)

    def _correlate(
        self,
        source: Value,
        target: Value,
        down: Walk,
        across: Walk,
        scale: Array | None = None,
        bias: Array | None = None,
        relu: bool = False,
    ) -> None:
        """The forward pass or, without a bias, one walk of dx."""
        plan, kernels, backward = self.plan, self.plan.kernels, bias is None
        flops = self.flops * len(down.taps) * len(across.taps) / self._taps_count
        if winograd := self._winograd_pays(source, target):
            packed = self._pack(kernels.WinogradWeights, down, across, backward, scale)
            op = kernels.WinogradCorrelate(
                source, target, *_patch(down, across), packed, bias, relu, plan.zeros
            )
        elif self.depthwise:
            weights = self.axes[1].kernel, _by_tap(self.weight.storage), scale, bias
            op = kernels.DepthwiseCorrelate(source, target, down, across, *weights, relu)
        else:
            kernel = (
                kernels.StripCorrelate if self._strips_pay(source, target) else kernels.Correlate
            )
            packed = self._pack(kernels.PackWeights, down, across, backward, scale)
            op = kernel(source, target, down, across, self.groups, packed, bias, relu)
        plan.add(op, ("dx " * backward + "(Winograd)" * winograd).strip(), flops)

    def _pack(
        self, packer: Any, down: Walk, across: Walk, backward: bool, scale: Array | None
    ) -> Array:
        op = packer(
            _by_tap(self.weight.storage),
            self.weight.shape[0],
            self.groups,
            np.array(
                [i * self.axes[1].kernel + j for i in down.taps for j in across.taps], np.intp
            ),
            backward,
            scale,
            self.plan.zeros,
        )
        self.plan.add_setup(op, "pack", packing=True)
        packed: Array = op.packed
        return packed

    # Estimates of each method's cycles for one sample, fitted to measurements.

    def _winograd_pays(self, source: Value, target: Value) -> bool:
        return self._winograd_cycles(source, target) < self._direct_cycles(source, target)

    def _strips_pay(self, source: Value, target: Value) -> bool:
        return self._strip_cycles(source, target) < self._tile_cycles(source, target)

    def _direct_cycles(self, source: Value, target: Value) -> float:
        return min(self._strip_cycles(source, target), self._tile_cycles(source, target))

    def _tile_cycles(self, source: Value, target: Value) -> float:
        vectors, depth = target.pitch // self.plan.lanes, self._taps_count * source.channels
        per_pixel = (depth + 4) * (0.53 * vectors + 0.25 * (vectors % 2))
        return target.height * target.width * per_pixel

    def _strip_cycles(self, source: Value, target: Value) -> float:
        length = int(self.plan.kernels.strip_length(target.width))
        narrow = target.pitch == self.plan.lanes and self.axes[1].kernel in (3, 5)
        if not (length and narrow and self._is_plain):
            return math.inf
        depth = self._taps_count * source.channels
        return target.height * -(-target.width // length) * length * (depth + 2) * 0.64

    def _scatter_cycles(self, dy: Value, dx: Value) -> float:
        if self.groups > 1:
            return math.inf
        lanes, taps = self.plan.lanes, self._taps_count
        product = -(-taps * dx.channels // lanes) * (0.55 * dy.channels + 2)
        return dy.height * dy.width * (product + 2 * taps * dx.pitch / lanes) + dx.size / lanes

    def _winograd_cycles(self, source: Value, target: Value) -> float:
        kernel, lanes = self.axes[0].kernel, self.plan.lanes
        square = kernel in (3, 5) and kernel == self.axes[1].kernel
        if not square or not self._is_plain or source.pitch % lanes:
            return math.inf
        inputs, outputs, side = source.pitch // lanes, target.pitch // lanes, 7 - kernel
        products = source.channels * outputs * (1 if outputs > 1 else 1.4)
        per_tile = 20 * products + 140 * inputs + (90 + 20 * side) * outputs + 150
        tiles = -(-target.height // side) * -(-target.width // side)
        return tiles * per_tile + 120 * products / self.plan.batch  # its weights are 4× as many


def pack_transposed(plan: Plan, matrix: Array, depth: int) -> Array:
    """The first `depth` columns of matrix[0], as the rows of a Product's B."""
    op = plan.kernels.PackWeights(matrix, depth, 1, np.zeros(1, np.intp), True, None, plan.zeros)
    plan.add_setup(op, "pack", packing=True)
    packed: Array = op.packed
    return packed


def _by_tap(storage: Array) -> Array:
    return storage.reshape(-1, *storage.shape[2:])


def _patch(down: Walk, across: Walk) -> tuple[int, int, int]:
    """The kernel size, and the padding at the top and left."""
    return len(down.taps), -down.offsets[0], -across.offsets[0]
