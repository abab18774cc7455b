"""Functions of one value at a time, and softmax."""

import math

import numpy as np

from cnn.reference.types import Array, Result


def pointwise(y: Array, slope: Array | float) -> Result:
    """Each input affects one output, so its gradient is that output's, times the slope."""
    return y, lambda dy: (dy * slope,)


def relu(x: Array) -> Result:
    return pointwise(np.maximum(x, 0), x > 0)


def leaky_relu(x: Array, slope: float = 0.01) -> Result:
    return pointwise(np.where(x > 0, x, slope * x), np.where(x > 0, 1, slope))


def elu(x: Array, alpha: float = 1.0) -> Result:
    below = alpha * np.expm1(np.minimum(x, 0))
    return pointwise(np.where(x > 0, x, below), np.where(x > 0, 1, below + alpha))


def hardtanh(x: Array, low: float = -1.0, high: float = 1.0) -> Result:
    """ReLU6 is this from 0 to 6."""
    return pointwise(np.clip(x, low, high), (x > low) & (x < high))


def hardsigmoid(x: Array) -> Result:
    return pointwise(np.clip(x / 6 + 0.5, 0, 1), (np.abs(x) < 3) / 6)


def hardswish(x: Array) -> Result:
    gate, _ = hardsigmoid(x)
    return pointwise(x * gate, gate + x * (np.abs(x) < 3) / 6)


def logistic(x: Array) -> Array:
    """1 / (1 + e⁻ˣ), in a form that cannot overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def sigmoid(x: Array) -> Result:
    return pointwise(logistic(x), logistic(x) * logistic(-x))


def tanh(x: Array) -> Result:
    return pointwise(np.tanh(x), 1 - np.tanh(x) ** 2)


def silu(x: Array) -> Result:
    return pointwise(x * logistic(x), logistic(x) * (1 + x * logistic(-x)))


def softplus(x: Array) -> Result:
    return pointwise(np.logaddexp(0, x), logistic(x))


def mish(x: Array) -> Result:
    gate = np.tanh(np.logaddexp(0, x))
    return pointwise(x * gate, gate + x * (1 - gate**2) * logistic(x))


def gelu(x: Array) -> Result:
    """x times the chance that a normal variable lies below x."""
    chance = np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2
    density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return pointwise(x * chance, chance + x * density)


def gelu_tanh(x: Array) -> Result:
    scale = math.sqrt(2 / math.pi)
    t = np.tanh(scale * (x + 0.044715 * x**3))
    chance, density = (1 + t) / 2, (1 - t * t) * scale * (1 + 3 * 0.044715 * x * x) / 2
    return pointwise(x * chance, chance + x * density)


def dropout(x: Array, kept: Array, p: float) -> Result:
    """`kept` is true with chance 1 − p, for each value, channel or sample."""
    scale = kept / (1 - p) if p < 1 else 0.0
    return pointwise(x * scale, scale)


def log_softmax(x: Array, axis: int = 1) -> Result:
    y = x - np.logaddexp.reduce(x, axis, keepdims=True)
    return y, lambda dy: (dy - np.exp(y) * dy.sum(axis, keepdims=True),)


def softmax(x: Array, axis: int = 1) -> Result:
    y = np.exp(log_softmax(x, axis)[0])
    return y, lambda dy: (y * (dy - (dy * y).sum(axis, keepdims=True)),)
