"""Batch, group and layer normalisation. They differ only in the values that share a mean."""

import numpy as np
from numpy.typing import ArrayLike

from cnn.reference.activations import pointwise
from cnn.reference.movement import sum_to
from cnn.reference.types import Array, Gradients, Result


def standardize(x: Array, axes: tuple[int, ...], eps: float) -> Result:
    """(x − mean) / deviation. An input moves its own output, the mean and the deviation."""

    def mean(values: Array) -> Array:
        return np.asarray(values.mean(axes, keepdims=True))

    deviation = np.sqrt(mean((x - mean(x)) ** 2) + eps)
    xhat = (x - mean(x)) / deviation
    return xhat, lambda dxhat: ((dxhat - mean(dxhat) - xhat * mean(dxhat * xhat)) / deviation,)


def along(axis: int, values: ArrayLike, x: Array) -> Array:
    """`values`, shaped to broadcast along one axis of x."""
    return np.reshape(values, [-1 if other == axis % x.ndim else 1 for other in range(x.ndim)])


def rescale(standardized: Result, weight: Array | None, bias: Array | None, axis: int) -> Result:
    """Follows a standardisation with y = weight · xhat + bias."""
    xhat, xhat_backward = standardized
    gamma = along(axis, np.ones(xhat.shape[axis]) if weight is None else weight, xhat)
    beta = along(axis, 0 if bias is None else bias, xhat)

    def backward(dy: Array) -> Gradients:
        (dx,) = xhat_backward(dy * gamma)
        return dx, sum_to(dy * xhat, gamma.shape).ravel(), sum_to(dy, gamma.shape).ravel()

    return gamma * xhat + beta, backward


def normalize(x: Array, mean: ArrayLike, std: ArrayLike) -> Result:
    """With a fixed mean and deviation for each channel, an input moves only its own output."""
    return pointwise((x - along(1, mean, x)) / along(1, std, x), 1 / along(1, std, x))


def batch_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    running: tuple[Array, Array] | None = None,
) -> Result:
    """Each channel, over the whole batch. Inference uses the `running` mean and variance."""
    if running is None:
        return rescale(standardize(x, (0, *range(2, x.ndim)), eps), weight, bias, 1)
    return rescale(normalize(x, running[0], np.sqrt(running[1] + eps)), weight, bias, 1)


def running_statistics(
    x: Array, running: tuple[Array, Array], momentum: float
) -> tuple[Array, Array]:
    """A batch norm's mean and variance, moved towards those of the batch x."""
    axes, (mean, variance) = (0, *range(2, x.ndim)), running
    return (
        mean + momentum * (x.mean(axes) - mean),
        variance + momentum * (x.var(axes, ddof=1) - variance),
    )


def group_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
) -> Result:
    """Each sample's groups of channels. A group for each channel is instance normalisation."""
    xhat, backward = standardize(x.reshape(len(x), groups, -1), (2,), eps)

    def grouped_backward(dxhat: Array) -> Gradients:
        return (backward(dxhat.reshape(xhat.shape))[0].reshape(x.shape),)

    return rescale((xhat.reshape(x.shape), grouped_backward), weight, bias, 1)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> Result:
    """The values along one axis, such as the channels of each pixel."""
    return rescale(standardize(x, (axis,), eps), weight, bias, axis)
