"""Layers that shift and scale each channel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cnn.core.arguments import Shape, flag, number, numbers, optional_size
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.nn.compiled import Compiled
from cnn.plan.builder import Plan, Value

if TYPE_CHECKING:
    from numpy.random import Generator

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _new_table(plan: Plan, channels: int) -> Array:
    return plan.zeros(plan.kernels.NORM_TABLE_ROWS, -(-channels // plan.lanes) * plan.lanes)


@dataclass
class PixelPasses:
    """The operations of a batch norm that visit every value."""

    kernels: Any
    table: Array
    relu: bool
    from_batch: bool

    def moments(self, x: Value) -> Any:
        return self.kernels.NormMoments(x)

    def forward(self, x: Value, y: Value) -> Any:
        return self.kernels.NormForward((x, y), self.table, self.relu)

    def gradient_sums(self, x: Value, dy: Value) -> Any:
        return self.kernels.NormGradientSums((x, dy), self.table, self.relu)

    def backward(self, x: Value, dy: Value, dx: Value) -> Any:
        return self.kernels.NormBackward((x, dy, dx), self.table, self.relu, self.from_batch)


class PlanePasses(PixelPasses):
    """The same in a planar plan, which has no ReLU."""

    def moments(self, x: Value) -> Any:
        return self.kernels.PlaneMoments((x,), self.table)

    def forward(self, x: Value, y: Value) -> Any:
        return self.kernels.PlaneForward((x, y), self.table)

    def gradient_sums(self, x: Value, dy: Value) -> Any:
        return self.kernels.PlaneGradientSums((x, dy), self.table)

    def backward(self, x: Value, dy: Value, dx: Value) -> Any:
        return self.kernels.PlaneBackward((x, dy, dx), self.table, self.from_batch)


class BatchNorm(Compiled):
    """Normalises by the batch's statistics in training, and by their running means otherwise."""

    _size_name = "num_features"
    _reads_planes = True

    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = optional_size("num_features", num_features)
        self.eps = number("eps", eps)
        self.momentum = None if momentum is None else number("momentum", momentum, 0, 1)
        self.affine = flag("affine", affine)
        self.track_running_stats = flag("track_running_stats", track_running_stats)
        if not track_running_stats:
            raise ValueError(
                "track_running_stats=False is not supported: in inference, a sample's output "
                "would depend on the rest of its batch"
            )
        self._names = ("weight", "bias", *STATISTICS) if affine else STATISTICS

    def _create(self, size: int, rng: Generator) -> dict[str, Parameter]:
        ones, zeros = np.ones(size, np.float32), np.zeros(size, np.float32)
        starts = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}
        return {
            name: Parameter(starts.get(name, np.zeros((), np.int64)), name not in STATISTICS)
            for name in self._names
        }

    def _size_of(self, arrays: Mapping[str, Array]) -> int | None:
        return arrays["running_mean"].size or None if "running_mean" in arrays else None

    def _min_batch(self, shape: Shape) -> int:
        return 2 if math.prod(shape[1:]) == 1 and not self.frozen else 1

    def _needs_padding(self, plan: Plan) -> bool:
        return (self._size or 0) < plan.lanes

    def _table_arguments(self, table: Array) -> tuple[Any, ...]:
        arrays = map(self._storage, ("weight", "bias", "running_mean", "running_var"))
        return table, self.num_features, self.eps, *arrays

    def _fold(self, plan: Plan, bias: Array | None) -> tuple[Array, Array]:
        """The scale and bias with which the convolution before can do this layer's work."""
        table = _new_table(plan, self._size or 0)
        bias = plan.zeros(table.shape[1]) if bias is None else bias
        plan.add_setup(plan.kernels.NormTable(*self._table_arguments(table), bias), "fold")
        return table[plan.kernels.SCALE], table[plan.kernels.SHIFT]

    def _lower(self, plan: Plan, x: Value, relu: bool = False) -> Value:
        kernels, table = plan.kernels, _new_table(plan, self._size or 0)
        from_batch = plan.training and not self.frozen
        passes = (PlanePasses if plan.planar else PixelPasses)(kernels, table, relu, from_batch)
        if from_batch:
            self._add_statistics(plan, x, passes)
        else:
            plan.add_setup(kernels.NormTable(*self._table_arguments(table)), "table")
        learning = from_batch and self.affine

        def apply() -> Value:
            y = plan.value(x.shape, x.needs_gradient or learning)
            plan.add(passes.forward(x, y))
            return y

        y = plan.remakable(apply)

        def add_backward(dy: Value) -> None:
            if from_batch:
                plan.add(partial := passes.gradient_sums(x, dy), "sums")
                gradients = [
                    plan.gradient_of(self._parameters[name]) if learning else None
                    for name in ("weight", "bias")
                ]
                values = plan.batch * math.prod(x.shape) // (self._size or 1)
                op = kernels.NormGradients(partial.sums, table, values, *gradients)
                plan.add(op, "sums")
                dy = plan.recall(dy) if x.needs_gradient else dy
            if x.needs_gradient:
                dx = plan.value(x.shape)
                plan.add(passes.backward(x, dy, dx), "dx")
                plan.send(x, dx)

        plan.on_backward(y, add_backward)
        return y

    def _add_statistics(self, plan: Plan, x: Value, passes: PixelPasses) -> None:
        if plan.batch < self._min_batch(x.shape):
            raise ValueError(
                f"{type(self).__name__} cannot train on one value per channel: "
                "use a batch of at least 2"
            )
        plan.add(moments := passes.moments(x), "statistics")
        op = plan.kernels.NormStatistics(
            moments.sums,
            -1 if self.momentum is None else self.momentum,
            self._storage("num_batches_tracked"),
            *self._table_arguments(passes.table),
        )
        plan.add(op, "statistics")
        plan.changed += [self._parameters[name] for name in STATISTICS]


class BatchNorm1d(BatchNorm):
    """Batch normalisation of (N, features) or (N, features, length)."""

    def output_shape(self, shape: Shape) -> Shape:
        self._check_input(shape, *("features", "length")[: 1 + (len(shape) == 2)])
        return tuple(shape)


class BatchNorm2d(BatchNorm):
    """Batch normalisation of images."""

    def output_shape(self, shape: Shape) -> Shape:
        self._check_input(shape, "channels", "height", "width")
        return tuple(shape)


class Normalize(Compiled):
    """(x - mean) / std, with one number for each channel or one for all."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean, self.std = numbers("mean", mean), numbers("std", std, 0)
        if 0 in self.std:
            raise ValueError(f"std must be positive, not {std}")

    def output_shape(self, shape: Shape) -> Shape:
        for name, values in (("means", self.mean), ("deviations", self.std)):
            if len(values) not in (1, channels := (*shape, 1)[0]):
                raise ValueError(
                    f"Normalize has {len(values)} {name}, but its input has {channels} channels"
                )
        return tuple(shape)

    def _lower(self, plan: Plan, x: Value) -> Value:
        kernels, table = plan.kernels, _new_table(plan, x.channels)
        table[kernels.MEAN, : x.channels] = self.mean
        table[kernels.SCALE, : x.channels] = np.reciprocal(self.std)
        y = plan.value(x.shape, x.needs_gradient)
        plan.add(kernels.NormForward((x, y), table, False))

        def add_backward(dy: Value) -> None:
            dx = plan.value(x.shape)
            plan.add(kernels.NormBackward((dy, dy, dx), table, False, False), "dx")
            plan.send(x, dx)

        plan.on_backward(y, add_backward)
        return y
