"""Pooling: the largest value of each window, or its mean."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cnn.reference.movement import pad, windows
from cnn.reference.types import Array, Gradients, Padding, Result, Sizes


def first_max(x: Array, axis: int) -> Result:
    """The largest value along an axis. It gets all of dy; of equal values, the first does."""
    largest = x.argmax(axis, keepdims=True)

    def backward(dy: Array) -> Gradients:
        dx = np.zeros(x.shape)
        np.put_along_axis(dx, largest, np.expand_dims(dy, axis), axis)
        return (dx,)

    return x.max(axis), backward


def max_pool(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    ceil_mode: bool = False,
) -> Result:
    ends = pool_padding(x.shape[2:], kernel_size, stride, padding, dilation, ceil_mode)
    padded, pad_backward = pad(x, ends, value=-np.inf)
    patches, windows_backward = windows(padded, kernel_size, stride, dilation)
    y, max_backward = first_max(patches, axis=2)
    return y, lambda dy: pad_backward(*windows_backward(*max_backward(dy)))


def avg_pool(
    x: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Result:
    dense = [1] * len(stride)
    ends = pool_padding(x.shape[2:], kernel_size, stride, padding, dense, ceil_mode)
    padded, pad_backward = pad(x, ends)
    patches, windows_backward = windows(padded, kernel_size, stride, dense)

    # A window's divisor is its sum over an image that is 1 wherever a value counts.
    counts, _ = pad(np.ones_like(x[:1, :1]), [(p, p) for p in padding], value=count_include_pad)
    counts, _ = pad(counts, [(0, after - before) for before, after in ends])
    divisor = divisor_override or windows(counts, kernel_size, stride, dense)[0].sum(axis=2)

    def backward(dy: Array) -> Gradients:
        dpatches = np.broadcast_to((dy / divisor)[:, :, None], patches.shape)
        return pad_backward(*windows_backward(dpatches))

    return patches.sum(axis=2) / divisor, backward


def pool_padding(
    sizes: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Padding:
    """`ceil_mode` adds room for a window that overhangs the end, if it starts in the image."""
    ends = []
    for n, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True):
        spare = n + 2 * p - (d * (k - 1) + 1)  # how far the window can slide
        overhang = -spare % s
        ends.append((p, p + overhang if ceil_mode and 0 <= spare + overhang < n + p else p))
    return ends


def adaptive_max_pool(x: Array, output_size: Sequence[int | None]) -> Result:
    return adaptive_pool(x, output_size, lambda window: first_max(window, axis=2))


def adaptive_avg_pool(x: Array, output_size: Sequence[int | None]) -> Result:
    def mean(window: Array) -> Result:
        count = window.shape[2]
        return window.mean(axis=2), lambda dy: (np.repeat(dy[..., None] / count, count, axis=2),)

    return adaptive_pool(x, output_size, mean)


def adaptive_pool(
    x: Array, output_size: Sequence[int | None], pool: Callable[[Array], Result]
) -> Result:
    """Of m windows along an axis of n values, window i covers ⌊i n / m⌋ to ⌈(i + 1) n / m⌉."""
    sizes = x.shape[2:]
    counts = [m or n for n, m in zip(sizes, output_size, strict=True)]
    y, rules = np.zeros((*x.shape[:2], *counts)), []
    for place in np.ndindex(*counts):
        axes = zip(place, sizes, counts, strict=True)
        view: Any = (..., *(slice(i * n // m, math.ceil((i + 1) * n / m)) for i, n, m in axes))
        y[..., *place], pool_backward = pool(x[view].reshape(*x.shape[:2], -1))
        rules.append((place, view, pool_backward))

    def backward(dy: Array) -> Gradients:
        dx = np.zeros(x.shape)
        for place, view, pool_backward in rules:
            dx[view] += pool_backward(dy[..., *place])[0].reshape(x[view].shape)
        return (dx,)

    return y, backward
