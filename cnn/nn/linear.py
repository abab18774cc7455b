"""Fully connected layers, and the step from images to rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from cnn.core.arguments import Shape, choice, flag, optional_size, whole_number
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.lower.conv.geometry import Walk
from cnn.lower.conv.passes import pack_transposed
from cnn.nn.compiled import INITIALISATIONS, Compiled, draw_weight_and_bias
from cnn.plan.builder import Plan, Value

if TYPE_CHECKING:
    from numpy.random import Generator


class Linear(Compiled):
    """y = x @ weight.T + bias"""

    _size_name = "in_features"

    def __init__(
        self, in_features: int | None, out_features: int, bias: bool = True, *, init: str = "he"
    ) -> None:
        self.in_features = optional_size("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        self.init = choice("init", init, *INITIALISATIONS)
        self._names = ("weight", "bias") if flag("bias", bias) else ("weight",)

    def output_shape(self, shape: Shape) -> Shape:
        self._check_input(shape, "features")
        return (self.out_features,)

    def flops(self, shape: Shape) -> int:
        return 2 * shape[0] * self.out_features

    def _create(self, size: int, rng: Generator) -> dict[str, Parameter]:
        shape = (self.out_features, size)
        return draw_weight_and_bias(shape, "bias" in self._names, self.init, rng)

    def _size_of(self, arrays: Mapping[str, Array]) -> int | None:
        shape = arrays["weight"].shape if "weight" in arrays else ()
        return shape[1] if len(shape) == 2 and shape[1] else None

    def _reads_image(self, plan: Plan, x: Value) -> bool:
        """Whether putting the weights in the image's order is less work than flattening it."""
        most_outputs = plan.batch // 4 if plan.training else 32
        return len(x.shape) > 1 and x.channels == x.pitch and self.out_features <= most_outputs

    def _lower(self, plan: Plan, x: Value, relu: bool = False) -> Value:
        """`x` is an image where `_reads_image` has made the Flatten before needless."""
        kernels, weight = plan.kernels, self._parameters["weight"]
        flops, flat = self.flops((math.prod(x.shape),)), len(x.shape) == 1
        y = plan.value((self.out_features,), x.needs_gradient or not self.frozen)
        matrix, bias = weight.storage if flat else weight.zeros(), self._storage("bias")
        if not flat:
            plan.add_setup(kernels.ReorderWeights(weight.storage, matrix, x, False), "pack")
        packing = flat and not plan.training and plan.batch >= 64
        if packing and y.channels >= 32 and x.channels <= 2048:
            # Weights that stay put repay packing, which lets a 1×1 convolution do the work.
            packed, once = pack_transposed(plan, matrix[None], x.channels), Walk(1, 1, [0], [0])
            op = kernels.Correlate(x, y, once, once, 1, packed, bias, relu)
        else:
            op = kernels.LinearForward(x, y, matrix, bias, relu)
        plan.add(op, "", flops)

        def add_backward(dy: Value) -> None:
            if not self.frozen:
                gradient = plan.gradient_of(weight)
                reordered = gradient if flat else weight.zeros()
                plan.add_last(kernels.LinearWeightGradient(x, dy, reordered), "dweight", flops)
                if not flat:
                    unpack = kernels.ReorderWeights(gradient, reordered, x, True)
                    plan.add_last(unpack, "dweight", after=True)
                if "bias" in self._names:
                    plan.add_sums(kernels.BiasGradient(dy), self._parameters["bias"], "dbias")
            if x.needs_gradient:
                dx = plan.value(x.shape)
                plan.add(kernels.LinearBackward(dy, dx, matrix), "dx", flops)
                plan.send(x, dx)

        plan.on_backward(y, add_backward, relu=relu)
        return y


class Flatten(Compiled):
    """Each sample as one row, in CHW order."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = whole_number("start_dim", start_dim, 1, 1)
        self.end_dim = whole_number("end_dim", end_dim, -1, -1)

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def _input(self, plan: Plan, shape: Shape, needs_gradient: bool) -> Value:
        return plan.value(self.output_shape(shape), needs_gradient)

    def _lower(self, plan: Plan, x: Value) -> Value:
        if len(x.shape) == 1:
            return x
        y = plan.value(self.output_shape(x.shape), x.needs_gradient)
        plan.add(plan.kernels.Flatten(x, y, False))

        def add_backward(dy: Value) -> None:
            dx = plan.value(x.shape)
            plan.add(plan.kernels.Flatten(dx, dy, True), "dx")
            plan.send(x, dx)

        plan.on_backward(y, add_backward)
        return y
