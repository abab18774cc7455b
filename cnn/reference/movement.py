"""Operators that only move or copy values. Their gradients move back, and add up over copies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnn.reference.types import Array, Gradients, Padding, Result, Sizes


def reshape(x: Array, shape: Sequence[int]) -> Result:
    return x.reshape(shape), lambda dy: (dy.reshape(x.shape),)


def permute(x: Array, axes: Sequence[int]) -> Result:
    return x.transpose(axes), lambda dy: (dy.transpose(np.argsort(axes)),)


def sum_to(dy: Array, shape: Sequence[int]) -> Array:
    """The gradient of an array of `shape` that was broadcast: the sum over its copies."""
    copied = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return np.asarray(dy.sum(axis=copied, keepdims=True))


def expand(x: Array, shape: Sequence[int]) -> Result:
    return np.broadcast_to(x, shape), lambda dy: (sum_to(dy, x.shape),)


def cat(*parts: Array, axis: int) -> Result:
    cuts = np.cumsum([part.shape[axis] for part in parts])[:-1]
    return np.concatenate(parts, axis), lambda dy: tuple(np.split(dy, cuts, axis))


def select(x: Array, index: Any) -> Result:
    """x[index]. A value that was not selected has no gradient; one selected twice has two."""

    def backward(dy: Array) -> Gradients:
        dx = np.zeros(x.shape)
        np.add.at(dx, index, dy)
        return (dx,)

    return x[index], backward


def crop(x: Array, padding: Padding) -> Array:
    inside: Any = (..., *(slice(before, -after or None) for before, after in padding))
    return np.asarray(x[inside])


def pad(x: Array, padding: Padding, mode: str = "constant", value: float = 0.0) -> Result:
    """Pads the last `len(padding)` axes with a constant, or with copies of x's own values."""
    if mode == "constant":
        y = np.pad(x, [(0, 0)] * (x.ndim - len(padding)) + list(padding), constant_values=value)
        return y, lambda dy: (crop(dy, padding),)
    rule: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
    sizes = x.shape[x.ndim - len(padding) :]
    sources = [np.pad(np.arange(n), ends, rule) for n, ends in zip(sizes, padding, strict=True)]
    return select(x, (..., *np.ix_(*sources)))


def windows(x: Array, kernel_size: Sizes, stride: Sizes, dilation: Sizes) -> Result:
    """The values under a sliding window, as [sample, channel, tap, *output position].

    A tap is one place in the window. Tap u of window r lies on x[r · stride + u · dilation].
    """
    reach = np.multiply(dilation, np.subtract(kernel_size, 1))  # from the first tap to the last
    starts = x.shape[2:] - reach  # how many places the first tap could lie on
    if min(starts) < 1:
        raise ValueError(f"no output: the window is larger than an input of {x.shape[2:]}")
    offsets = [np.multiply(tap, dilation) for tap in np.ndindex(*kernel_size)]
    views: list[Any] = [(..., *map(slice, offset, offset + starts, stride)) for offset in offsets]

    def backward(dy: Array) -> Gradients:
        dx = np.zeros(x.shape)
        for tap, view in enumerate(views):
            dx[view] += dy[:, :, tap]
        return (dx,)

    return np.stack([x[view] for view in views], axis=2), backward
