"""Estimates of each convolution method's cycles for one sample, fitted to measurements.

A method that cannot do the job costs infinity.
"""

import math
from dataclasses import dataclass

from cnn.lower.conv.geometry import Axis
from cnn.plan.builder import Plan, Value

WINNERS_REACH = 2**20  # keeps the offset of a winner within 32 bits


@dataclass
class Costs:
    plan: Plan
    axes: tuple[Axis, Axis]
    groups: int

    @property
    def _is_plain(self) -> bool:
        return self.groups == 1 and all(a.stride == a.dilation == 1 for a in self.axes)

    @property
    def _taps(self) -> int:
        return self.axes[0].kernel * self.axes[1].kernel

    def _patch_vectors(self, x: Value) -> int:
        return self.axes[0].kernel * -(-self.axes[1].kernel * x.pitch // self.plan.lanes)

    def _per_patch(self, vectors: int) -> float:
        held = int(self.plan.kernels.vectors_held(vectors))
        return -(-vectors // held) * (0.8 * held + 1.7)

    def winograd_pays(self, source: Value, target: Value) -> bool:
        return self.winograd(source, target) < self.direct(source, target)

    def strips_pay(self, source: Value, target: Value) -> bool:
        return self.strips(source, target) < self.tile(source, target)

    def scatter_pays(self, dy: Value, dx: Value) -> bool:
        return self.scatter(dy, dx) == self.input_gradient(dy, dx)

    def winners_pay_for_weights(self, x: Value, dy: Value) -> bool:
        unpooled = min(self.winograd(x, dy), self.tile(x, dy)) + 1.5 * dy.size / self.plan.lanes
        return self.winners(x, dy, self._patch_vectors(x)) < min(unpooled, self.strips(x, dy))

    def patches_pay(self, x: Value, dy: Value) -> bool:
        return 1.15 * self.patches(x, dy) < min(self.winograd(x, dy), self.direct(x, dy))

    def winners_pay_for_input(self, dy: Value, dx: Value) -> bool:
        vectors = math.prod(axis.kernel + 1 for axis in self.axes) * dx.pitch // self.plan.lanes
        adding = dy.height * dy.width / 4 * vectors
        return self.winners(dx, dy, vectors) + adding < self.input_gradient(dy, dx)

    def input_gradient(self, dy: Value, dx: Value) -> float:
        strides = self.axes[0].stride * self.axes[1].stride
        reached = math.prod(min(axis.kernel / axis.stride, 1) for axis in self.axes)
        zeroing = (1 - reached) * dx.height * dx.width * (dx.pitch / self.plan.lanes + 8)
        direct = self.direct(dy, dx) / strides + zeroing
        return min(self.scatter(dy, dx), self.winograd(dy, dx), direct)

    def direct(self, source: Value, target: Value) -> float:
        return min(self.strips(source, target), self.tile(source, target))

    def tile(self, source: Value, target: Value) -> float:
        vectors, depth = target.pitch // self.plan.lanes, self._taps * source.channels
        per_pixel = (depth + 4) * (0.53 * vectors + 0.25 * (vectors % 2))
        return target.height * target.width * per_pixel

    def strips(self, source: Value, target: Value) -> float:
        narrow = target.pitch == self.plan.lanes and self.axes[1].kernel in (3, 5)
        if not (narrow and self._is_plain and self.plan.kernels.strips_cover(target.width)):
            return math.inf
        covered = target.width + target.width % 2
        return target.height * covered * (self._taps * source.channels + 2) * 0.58

    def scatter(self, dy: Value, dx: Value) -> float:
        if self.groups > 1:
            return math.inf
        lanes, taps = self.plan.lanes, self._taps
        product = -(-taps * dx.channels // lanes) * (0.55 * dy.channels + 2)
        return dy.height * dy.width * (product + 2 * taps * dx.pitch / lanes) + dx.size / lanes

    def winograd(self, source: Value, target: Value) -> float:
        kernel, lanes = self.axes[0].kernel, self.plan.lanes
        square = kernel in (3, 5) and kernel == self.axes[1].kernel
        if not square or not self._is_plain or source.pitch % lanes:
            return math.inf
        inputs, outputs, side = source.pitch // lanes, target.pitch // lanes, 7 - kernel
        products = source.channels * outputs * (1 if outputs > 1 else 1.7)
        per_tile = 20 * products + 120 * inputs + (60 + 15 * side) * outputs + 80
        tiles = -(-target.height // side) * -(-target.width // side)
        return tiles * per_tile + 100 * products / self.plan.batch  # its weights are 4× as many

    def winners(self, x: Value, y: Value, vectors: int) -> float:
        """`vectors` are read for each winner."""
        longest = max((x.width + y.width) * x.pitch * self.axes[0].kernel, y.channels * vectors)
        if not self._is_plain or longest > WINNERS_REACH:
            return math.inf
        return (y.height // 2) * (y.width // 2) * y.channels * self._per_patch(vectors)

    def patches(self, x: Value, dy: Value) -> float:
        pixels = math.prod(max(a.inputs, a.outputs * a.stride + a.kernel) for a in self.axes)
        too_far = x.count * pixels * x.pitch >= 2**31  # for the offset of a patch
        if self.groups > 1 or too_far or any(axis.dilation > 1 for axis in self.axes):
            return math.inf
        return dy.height * dy.width * dy.channels * self._per_patch(self._patch_vectors(x))
