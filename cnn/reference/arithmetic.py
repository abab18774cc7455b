"""Arithmetic on tensors of equal rank, which broadcast over axes of size 1, and reductions."""

import numpy as np

from cnn.reference.activations import pointwise
from cnn.reference.movement import sum_to
from cnn.reference.types import Array, Result


def binary(a: Array, b: Array, y: Array, along_a: Array | float, along_b: Array | float) -> Result:
    """y, with its slope along each operand. An operand that was broadcast sums over its copies."""
    return y, lambda dy: (sum_to(dy * along_a, a.shape), sum_to(dy * along_b, b.shape))


def add(a: Array, b: Array) -> Result:
    return binary(a, b, a + b, 1, 1)


def sub(a: Array, b: Array) -> Result:
    return binary(a, b, a - b, 1, -1)


def mul(a: Array, b: Array) -> Result:
    return binary(a, b, a * b, b, a)


def div(a: Array, b: Array) -> Result:
    return binary(a, b, a / b, 1 / b, -a / b**2)


def maximum(a: Array, b: Array) -> Result:
    share = (a > b) + (a == b) / 2  # equal values get half each
    return binary(a, b, np.maximum(a, b), share, 1 - share)


def minimum(a: Array, b: Array) -> Result:
    share = (a < b) + (a == b) / 2
    return binary(a, b, np.minimum(a, b), share, 1 - share)


def prelu(x: Array, slope: Array) -> Result:
    """A leaky ReLU whose slope is learnt."""
    along_x = np.where(x > 0, 1, slope)
    return binary(x, slope, x * along_x, along_x, np.minimum(x, 0))


def neg(x: Array) -> Result:
    return pointwise(-x, -1)


def abs(x: Array) -> Result:
    return pointwise(np.abs(x), np.sign(x))


def pow(x: Array, exponent: float) -> Result:
    return pointwise(x**exponent, exponent * x ** (exponent - 1) if exponent else 0)


def sqrt(x: Array) -> Result:
    return pow(x, 0.5)


def rsqrt(x: Array) -> Result:
    return pow(x, -0.5)


def exp(x: Array) -> Result:
    return pointwise(np.exp(x), np.exp(x))


def log(x: Array) -> Result:
    return pointwise(np.log(x), 1 / x)


def clamp(x: Array, low: float = -np.inf, high: float = np.inf) -> Result:
    """Unlike `hardtanh`, it passes the gradient at the bounds too."""
    y = np.clip(x, low, high)
    return pointwise(y, y == x)


def sum(x: Array, axes: tuple[int, ...]) -> Result:
    """A sum's backward pass is a broadcast, as a broadcast's is a sum."""
    return x.sum(axes, keepdims=True), lambda dy: (np.broadcast_to(dy, x.shape),)


def mean(x: Array, axes: tuple[int, ...]) -> Result:
    y = x.mean(axes, keepdims=True)
    return y, lambda dy: (np.broadcast_to(dy * y.size / x.size, x.shape),)


def amax(x: Array, axes: tuple[int, ...]) -> Result:
    """Equal largest values share the gradient."""
    y = x.max(axes, keepdims=True)
    return pointwise(y, (x == y) / (x == y).sum(axes, keepdims=True))
