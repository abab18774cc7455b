"""Batch normalisation, and the fixed shift and scale of `Normalize`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.graph.node import Node
from cnn.plan.builder import Plan, Value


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


def _table_arguments(node: Node, table: Array) -> tuple[Any, ...]:
    weights = map(node.weights.get, ("weight", "bias", "running_mean", "running_var"))
    gamma, beta, *statistics = (weight and weight.storage for weight in weights)
    if (gamma is None) != (beta is None):
        neutral = np.full(table.shape[1], gamma is None, table.dtype)
        gamma, beta = (neutral if one is None else one for one in (gamma, beta))
    return table, node.shape[0], node.arguments["eps"], gamma, beta, *statistics


def fold(plan: Plan, node: Node, bias: Array | None) -> tuple[Array, Array]:
    """The scale and bias with which the convolution before can do the batch norm's work."""
    table = _new_table(plan, node.shape[0])
    bias = plan.zeros(table.shape[1]) if bias is None else bias
    plan.add_setup(plan.kernels.NormTable(*_table_arguments(node, table), bias), "fold")
    return table[plan.kernels.SCALE], table[plan.kernels.SHIFT]


def batch_norm(plan: Plan, node: Node, x: Value) -> Value:
    kernels, table = plan.kernels, _new_table(plan, node.shape[0])
    from_batch, relu = node.arguments["from_batch"], bool(node.fused_one("relu"))
    passes = (PlanePasses if plan.planar else PixelPasses)(kernels, table, relu, from_batch)
    values = plan.batch * node.size // node.shape[0]  # of one channel
    if not from_batch:
        plan.add_setup(kernels.NormTable(*_table_arguments(node, table)), "table")
    elif values > 1:
        _add_statistics(plan, node, x, passes)
    else:
        raise ValueError(
            f"{node.label} cannot train on one value per channel: use a batch of at least 2"
        )
    affine = [node.weights.get(name) for name in ("weight", "bias")]
    learning = any(map(plan.learns, affine))

    def apply() -> Value:
        y = plan.value(x.shape, x.needs_gradient or learning)
        plan.add(passes.forward(x, y))
        return y

    y = plan.remakable(apply)

    def add_backward(dy: Value) -> None:
        if from_batch or learning:
            plan.add(partial := passes.gradient_sums(x, dy), "sums")
            gradients = [
                plan.gradient_of(one) if one and plan.learns(one) else plan.zeros(table.shape[1])
                for one in affine
            ]
            plan.add(kernels.NormGradients(partial.sums, table, values, *gradients), "sums")
            dy = plan.recall(dy) if x.needs_gradient else dy
        if x.needs_gradient:
            dx = plan.value(x.shape)
            plan.add(passes.backward(x, dy, dx), "dx")
            plan.send(x, dx)

    plan.on_backward(y, add_backward)
    return y


def _add_statistics(plan: Plan, node: Node, x: Value, passes: PixelPasses) -> None:
    momentum, count = node.arguments["momentum"], node.weights.get("num_batches_tracked")
    plan.add(moments := passes.moments(x), "statistics")
    op = plan.kernels.NormStatistics(
        moments.sums,
        -1 if momentum is None else momentum,
        count.storage if count else np.zeros(1, np.int64),
        *_table_arguments(node, passes.table),
    )
    plan.add(op, "statistics")
    plan.changed += [
        weight for name, weight in node.weights.items() if name not in ("weight", "bias")
    ]


def normalize(plan: Plan, node: Node, x: Value) -> Value:
    kernels, table = plan.kernels, _new_table(plan, x.channels)
    table[kernels.MEAN, : x.channels] = node.arguments["mean"]
    table[kernels.SCALE, : x.channels] = np.reciprocal(np.array(node.arguments["std"], float))
    y = plan.value(x.shape, x.needs_gradient)
    plan.add(kernels.NormForward((x, y), table, False))

    def add_backward(dy: Value) -> None:
        dx = plan.value(x.shape)
        plan.add(kernels.NormBackward((dy, dy, dx), table, False, False), "dx")
        plan.send(x, dx)

    plan.on_backward(y, add_backward)
    return y


LOWERINGS = {"batch_norm": batch_norm, "normalize": normalize}
