"""Losses. Each returns its value, and its gradient with respect to the network's output y."""

import numpy as np
from numpy.typing import ArrayLike

from cnn.reference.activations import log_softmax, logistic
from cnn.reference.normalization import along
from cnn.reference.types import Array


def nll_loss(
    y: Array,
    target: Array,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[float, Array]:
    """−Σ t · y, of log-probabilities y. A target is a class, or a probability for each class."""
    classes, weight = y.shape[1], along(1, 1.0 if weight is None else weight, y)
    if target.shape == y.shape:
        t, counted, count = target, np.array(True), y.size / classes
    else:
        counted = target[:, None] != ignore_index
        t = (target[:, None] == along(1, np.arange(classes), y)) & counted
        count = (t * weight).sum()
    t = ((1 - label_smoothing) * t + label_smoothing / classes) * weight * counted
    dy = -t / (count if reduction == "mean" else 1)
    return float((dy * y).sum()), dy


def cross_entropy(
    y: Array,
    target: Array,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> tuple[float, Array]:
    """`nll_loss` of the softmax of logits, for each sample or each pixel."""
    log_p, backward = log_softmax(y, axis=1)
    loss, dlog_p = nll_loss(log_p, target, weight, ignore_index, reduction, label_smoothing)
    return loss, backward(dlog_p)[0]


def total(
    losses: Array, slopes: Array, reduction: str, weight: ArrayLike | None = None
) -> tuple[float, Array]:
    """The sum or mean of a loss for each value."""
    scale = np.asarray(1.0 if weight is None else weight)
    scale = scale / (losses.size if reduction == "mean" else 1)
    return float((losses * scale).sum()), slopes * scale


def mse_loss(y: Array, t: Array, reduction: str = "mean") -> tuple[float, Array]:
    return total((y - t) ** 2, 2 * (y - t), reduction)


def l1_loss(y: Array, t: Array, reduction: str = "mean") -> tuple[float, Array]:
    return total(np.abs(y - t), np.sign(y - t), reduction)


def smooth_l1_loss(
    y: Array, t: Array, reduction: str = "mean", beta: float = 1.0
) -> tuple[float, Array]:
    """A parabola within `beta` of the target, and `l1_loss` beyond."""
    slopes = np.clip((y - t) / beta, -1, 1) if beta else np.sign(y - t)
    return total(slopes * (y - t) - beta * slopes**2 / 2, slopes, reduction)


def binary_cross_entropy(
    y: Array, t: Array, weight: ArrayLike | None = None, reduction: str = "mean"
) -> tuple[float, Array]:
    losses = -t * np.log(y) - (1 - t) * np.log(1 - y)
    return total(losses, (y - t) / (y * (1 - y)), reduction, weight)


def binary_cross_entropy_with_logits(
    y: Array,
    t: Array,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> tuple[float, Array]:
    """`binary_cross_entropy` of sigmoid(y), in a form that divides by nothing."""
    yes, no = t * np.asarray(1.0 if pos_weight is None else pos_weight), 1 - t
    losses = yes * np.logaddexp(0, -y) + no * np.logaddexp(0, y)
    return total(losses, no * logistic(y) - yes * logistic(-y), reduction, weight)
