"""The compiled losses. Their kernels take each sample as one row, where no lane is idle."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.arrays import Array
from cnn.plan.builder import Plan, Value
from cnn_ext.engine import Op

BAND_VALUES = 4096  # of a sample, which one thread takes at a time


class Outputs(NamedTuple):
    """A network's outputs as rows, their shape before that, and the port of their targets."""

    rows: Value
    shape: Shape
    port: int


class LossSteps(NamedTuple):
    dy: Value  # as rows
    scale: Array  # of the sum, to be set before each run
    totals: Array  # after a run: the loss, and how many classes were right


def add_cross_entropy(
    plan: Plan,
    y: Outputs,
    weights: Array,
    smoothing: float,
    ignored: int,
    soft: Array,
    logits: bool,
) -> LossSteps:
    """`soft[0]`, set before each run, says whether the port has probabilities or labels."""
    pixels = math.prod(y.shape[1:])
    kernel = plan.kernels.PixelCrossEntropy if pixels > 1 else plan.kernels.CrossEntropy
    bands = min(y.rows.size // BAND_VALUES, pixels // plan.lanes)
    return _add(plan, y, partial(kernel, y.port, weights, smoothing, ignored, soft, logits), bands)


def add_pointwise_loss(
    plan: Plan, y: Outputs, kind: str, weights: Sequence[float], settings: Sequence[float]
) -> LossSteps:
    """`weights` and `settings` have one entry, or one for each output."""

    def in_vectors(values: Sequence[float]) -> Array:
        row = plan.zeros(plan.lanes if len(values) == 1 else y.rows.pitch)
        row[: y.rows.channels] = values
        return row

    name = plan.name
    target, plan.name = plan.read(plan.value(y.rows.shape), y.port, y.shape), name
    arguments = getattr(plan.kernels, kind), target, in_vectors(weights), in_vectors(settings)
    return _add(
        plan, y, partial(plan.kernels.PointwiseLoss, *arguments), y.rows.size // BAND_VALUES
    )


def _add(plan: Plan, y: Outputs, kernel: Callable[..., Op], bands: int) -> LossSteps:
    dy, scale, totals = plan.value(y.rows.shape), np.ones(1), np.zeros(2)
    results = np.zeros((plan.batch, max(bands, 1), 2))
    plan.add(kernel(y.rows, dy, scale, results))
    plan.add_last(plan.kernels.LossTotal(scale, results, totals), "")
    return LossSteps(dy, scale, totals)
