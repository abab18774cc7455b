"""The three passes of a convolution, each by the method that suits its shape."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.lower.conv.costs import Costs
from cnn.lower.conv.geometry import Axis, Walk
from cnn.lower.pool import Halving
from cnn.plan.builder import Plan, Value


class Ending(NamedTuple):
    """What the forward pass does to each sum."""

    scale: Array | None
    bias: Array | None
    relu: bool


@dataclass
class Passes:
    """With a `pool`, y and dy are those of the 2×2 max-pool after the convolution."""

    plan: Plan
    weight: Parameter
    axes: tuple[Axis, Axis]
    groups: int
    flops: int
    pool: Halving | None = None

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def _costs(self) -> Costs:
        return Costs(self.plan, self.axes, self.groups)

    def forward(
        self, x: Value, y: Value, scale: Array | None, bias: Array | None, relu: bool
    ) -> None:
        down, across = (axis.paired() if self.pool else axis.forward() for axis in self.axes)
        self._correlate(x, y, down, across, Ending(scale, bias, relu))

    def input_gradient(self, dy: Value, dx: Value) -> None:
        plan, kernels = self.plan, self.plan.kernels
        if self.pool and self._costs.winners_pay_for_input(self.pool.image, dx):
            weights = kernels.BorderWeights(self.weight.storage, dy.channels, plan.zeros)
            plan.add_setup(weights, "pack", packing=True)
            walks = [axis.paired() for axis in self.axes]
            op = kernels.WinnersInputGradient(dy, dx, *walks, self.pool.winners, weights)
            plan.add(op, "dx (winners)", self.flops)
            return
        dy = self.pool.unpool(dy) if self.pool else dy
        if self._costs.scatter_pays(dy, dx):
            matrix = self.weight.storage.reshape(1, -1, self.weight.storage.shape[-1])
            packed = pack_transposed(plan, matrix, dy.channels)
            walks = [axis.forward() for axis in self.axes]
            plan.add(kernels.ScatterGradient(dy, dx, *walks, packed), "dx (scattered)", self.flops)
            return
        for down, across in itertools.product(*(axis.backward() for axis in self.axes)):
            self._correlate(dy, dx, down, across, None)

    def weight_gradient(self, x: Value, dy: Value) -> None:
        plan, kernels, costs, pool = self.plan, self.plan.kernels, self._costs, self.pool
        y, walks = pool.image if pool else dy, [axis.forward() for axis in self.axes]
        unpooled = pool.unpool if pool else lambda dy: dy
        method, adder = "", None
        if self.depthwise:
            op = kernels.DepthwiseWeightGradient(x, dy, *walks)
        elif pool and costs.winners_pay_for_weights(x, y):
            walks = [axis.paired() for axis in self.axes]
            op = kernels.WinnersWeightGradient(x, dy, *walks, pool.winners)
            method, adder = " (winners)", partial(kernels.AddPatchSums, x=x)
        elif costs.patches_pay(x, y):
            op = kernels.PatchWeightGradient(x, unpooled(dy), *walks)
            method, adder = " (patches)", partial(kernels.AddPatchSums, x=x)
        elif costs.winograd_pays(x, y):
            op = kernels.WinogradWeightGradient(x, unpooled(dy), *walks, plan.zeros)
            method = " (Winograd)"
        elif not costs.strips_pay(x, y):
            op = kernels.ConvWeightGradient(x, unpooled(dy), *walks, self.groups)
        elif pool and y.height % 2 == y.width % 2 == 0:
            op = kernels.StripWeightGradient(x, dy, *walks, pool.winners)
        else:
            op = kernels.StripWeightGradient(x, unpooled(dy), *walks, None)
        plan.add_sums(op, self.weight, "dweight" + method, self.flops, adder)

    def _correlate(
        self, source: Value, target: Value, down: Walk, across: Walk, ending: Ending | None
    ) -> None:
        """The forward pass or, without an `ending`, one walk of dx."""
        plan, kernels, backward = self.plan, self.plan.kernels, ending is None
        scale, bias, relu = ending or Ending(None, None, relu=False)
        pool = None if backward else self.pool
        fused = relu, pool is not None, pool and pool.winners
        y = plan.value((target.channels, down.count, across.count)) if pool else target
        if winograd := self._costs.winograd_pays(source, y):
            packed = self._pack(kernels.WinogradWeights, down, across, backward, scale)
            bias = plan.zeros(y.pitch) if bias is None and not backward else bias
            op = kernels.WinogradCorrelate(
                source, target, down, across, packed, bias, *fused, plan.zeros
            )
        elif self.depthwise:
            weights = self.axes[1].kernel, _by_tap(self.weight.storage), scale, bias
            op = kernels.DepthwiseCorrelate(source, target, down, across, *weights, relu)
        else:
            strips = self._costs.strips_pay(source, y)
            kernel = kernels.StripCorrelate if strips else kernels.Correlate
            packed = self._pack(kernels.PackWeights, down, across, backward, scale)
            op = kernel(source, target, down, across, self.groups, packed, bias, *fused)
        share = len(down.taps) * len(across.taps) / math.prod(self.weight.shape[2:])
        what = "dx " * backward + "and pool " * (pool is not None) + "(Winograd)" * winograd
        plan.add(op, what.strip(), self.flops * share)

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


def pack_transposed(plan: Plan, matrix: Array, depth: int) -> Array:
    """The first `depth` columns of matrix[0], as the rows of a Product's B."""
    op = plan.kernels.PackWeights(matrix, depth, 1, np.zeros(1, np.intp), True, None, plan.zeros)
    plan.add_setup(op, "pack", packing=True)
    packed: Array = op.packed
    return packed


def _by_tap(storage: Array) -> Array:
    return storage.reshape(-1, *storage.shape[2:])
