"""Batch normalisation, and the fixed shift and scale of `Normalize`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.graph.node import Node
from cnn.lower.pointwise import NO_ACTIVATION, activation_of
from cnn.plan.builder import Plan, Value
from cnn_ext.engine import Op, Tensor
from cnn_ext.kernels import Kernels

HALVE_FROM_VALUES = 2**18  # a smaller batch stays in cache
DEAR_SLOPES = ("silu", "hardswish")


def new_table(plan: Plan, channels: int) -> Array:
    return plan.zeros(plan.kernels.NORM_TABLE_ROWS, -(-channels // plan.lanes) * plan.lanes)


@dataclass
class PixelPasses:
    """The operations of a batch or group norm that visit every value."""

    kernels: Kernels
    table: Any  # an array or, for a group norm, a tensor with one for each sample
    from_batch: bool
    activation: tuple[int, float, float]

    def moments(self, x: Value, halved: Value | None) -> Op:
        return self.kernels.HalvedMoments(x, halved) if halved else self.kernels.NormMoments(x)

    def forward(self, x: Value, y: Value) -> Op:
        return self.kernels.NormForward((x, y), self.table, self.from_batch, *self.activation)

    def gradient_sums(self, *tensors: Value) -> Op:
        return self.kernels.NormGradientSums(tensors, self.table, self.from_batch, *self.activation)

    def backward(self, x: Value, dy: Value, dx: Value, behind_activation: bool) -> Op:
        activation = NO_ACTIVATION if behind_activation else self.activation
        return self.kernels.NormBackward((x, dy, dx), self.table, self.from_batch, *activation)


class PlanePasses(PixelPasses):
    """The same in a planar plan, which has no activation and halves nothing."""

    def moments(self, x: Value, halved: Value | None) -> Op:
        return self.kernels.PlaneMoments((x,), self.table)

    def forward(self, x: Value, y: Value) -> Op:
        return self.kernels.PlaneForward((x, y), self.table)

    def gradient_sums(self, *tensors: Value) -> Op:
        return self.kernels.PlaneGradientSums(tensors, self.table)

    def backward(self, x: Value, dy: Value, dx: Value, behind_activation: bool) -> Op:
        return self.kernels.PlaneBackward((x, dy, dx), self.table, self.from_batch)


def _halved(plan: Plan, node: Node, x: Value) -> Value | None:
    """Room for a bfloat16 copy of x or dy, if they are large and x is a convolution's result."""
    convolved = node.inputs[0].op in ("conv", "conv_transpose")
    large = x.size * plan.batch >= HALVE_FROM_VALUES
    if plan.bfloat16 and node.arguments["from_batch"] and convolved and large:
        return plan.value((x.pitch // 2, *x.shape[1:]), padded=False)
    return None


def has_dear_slope(node: Node) -> bool:
    return any(one.op in DEAR_SLOPES for one in node.fused)


def _room_for_dy(plan: Plan, node: Node, x: Value, dy: Value) -> Value | None:
    """Where dy waits for the batch's sums, if it is to be halved or its slope is dear to repeat."""
    if not x.needs_gradient or plan.is_kept_anyway(dy):
        return None
    dear = node.arguments["from_batch"] and has_dear_slope(node)
    return _halved(plan, node, x) or (plan.value(x.shape) if dear else None)


def _table_arguments(node: Node, table: Array) -> tuple[Any, ...]:
    weights = map(node.weights.get, ("weight", "bias", "running_mean", "running_var"))
    gamma, beta, *statistics = (weight and weight.storage for weight in weights)
    if (gamma is None) != (beta is None):
        neutral = np.full(table.shape[1], gamma is None, table.dtype)
        gamma, beta = (neutral if one is None else one for one in (gamma, beta))
    return table, node.shape[0], node.arguments["eps"], gamma, beta, *statistics


def fold(plan: Plan, node: Node, bias: Parameter | None) -> Array:
    """A table with whose SCALE and SHIFT the convolution before can do the batch norm's work."""

    def make() -> Array:
        table = new_table(plan, node.shape[0])
        shift = bias.storage if bias else plan.zeros(table.shape[1])
        arguments: tuple[Any, ...] = *_table_arguments(node, table), shift
        plan.add_setup(plan.kernels.NormTable(*arguments), "fold")
        return table

    sources = *node.weights.values(), *filter(None, [bias])
    return plan.shared(("fold", *node.weights, node.arguments["eps"]), sources, make)


def scaled(plan: Plan, dy: Value, table: Array) -> Value:
    """The gradient behind a folded batch norm."""
    dx = plan.value(dy.shape)
    plan.add(plan.kernels.NormBackward((dy, dy, dx), table), "batch norm dx")
    return dx


def batch_norm(plan: Plan, node: Node, x: Value) -> Value:
    kernels, table = plan.kernels, new_table(plan, node.shape[0])
    from_batch = node.arguments["from_batch"]
    activation = activation_of(plan, node.fused[0]) if node.fused else NO_ACTIVATION
    passes = (PlanePasses if plan.planar else PixelPasses)(kernels, table, from_batch, activation)
    values = plan.batch * node.size // node.shape[0]  # of one channel
    halved = _halved(plan, node, x)
    kept = halved or x
    if not from_batch:
        plan.add_setup(kernels.NormTable(*_table_arguments(node, table)), "table")
    elif values > 1:
        plan.add(moments := passes.moments(x, halved), "statistics")
        assert moments.sums
        add_statistics(plan, node, moments.sums, table)
    else:
        raise ValueError(
            f"{node.label} cannot train on one value per channel: use a batch of at least 2"
        )
    learning = any(map(plan.learns, node.weights.values()))

    def apply() -> Value:
        y = plan.value(x.shape, x.needs_gradient or learning)
        plan.add(passes.forward(kept, y))
        return y

    y = plan.remakable(apply)

    def add_backward(dy: Value) -> None:
        copy = _room_for_dy(plan, node, x, dy)
        if from_batch or learning:
            plan.add(partial := passes.gradient_sums(kept, copy or dy, dy), "sums")
            assert partial.sums
            total = kernels.NormGradients(
                partial.sums, table, values, *affine_gradients(plan, node)
            )
            if from_batch:
                plan.add(total, "sums")
                dy = copy or (plan.recall(dy) if x.needs_gradient else dy)
            else:  # dx does not wait for the whole batch
                plan.add_last(total, "sums")
        if x.needs_gradient:
            dx = plan.value(x.shape)
            plan.add(passes.backward(kept, dy, dx, behind_activation=copy is not None), "dx")
            plan.send(x, dx)

    plan.on_backward(y, add_backward)
    return y


def affine_gradients(plan: Plan, node: Node) -> list[Array]:
    """Room for dgamma and dbeta."""
    shape = (-(-node.shape[0] // plan.lanes) * plan.lanes,)
    return [plan.room_for_gradient(node.weights.get(name), shape) for name in ("weight", "bias")]


def add_statistics(plan: Plan, node: Node, moments: Tensor, table: Array) -> None:
    momentum, count = node.arguments["momentum"], node.weights.get("num_batches_tracked")
    op = plan.kernels.NormStatistics(
        moments,
        -1 if momentum is None else momentum,
        count.storage if count else np.zeros(1, np.int64),
        *_table_arguments(node, table),
    )
    plan.add(op, "statistics")
    plan.changed += [
        weight for name, weight in node.weights.items() if name not in ("weight", "bias")
    ]


def normalize(plan: Plan, node: Node, x: Value) -> Value:
    """The result lies as x does: a first convolution takes few channels without padding."""

    def standardize(source: Value, mean: Any, what: str) -> Value:
        result = plan.value(x.shape, x.needs_gradient, padded=source.pitch % plan.lanes == 0)
        rows = plan.zeros(2, -(-256 // source.pitch), source.pitch)
        rows[0, :, : x.channels] = mean
        rows[1, :, : x.channels] = np.reciprocal(np.array(node.arguments["std"], float))
        plan.add(plan.kernels.Standardize(source, result, *rows.reshape(2, -1)), what)
        return result

    y = plan.remakable(lambda: standardize(x, node.arguments["mean"], ""))
    plan.on_backward(y, lambda dy: plan.send(x, standardize(dy, 0, "dx")))
    return y


LOWERINGS = {"batch_norm": batch_norm, "normalize": normalize}
