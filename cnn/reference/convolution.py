"""Convolution and its transpose, over any number of spatial axes."""

import numpy as np

from cnn.reference.movement import crop, pad, windows
from cnn.reference.types import Array, Gradients, Padding, Result, Sizes


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    dilation: Sizes = (1, 1),
    groups: int = 1,
) -> Result:
    """One linear layer, applied to every window. `weight` is [out, in / groups, *kernel]."""
    padded, pad_backward = pad(x, padding)
    patches, windows_backward = windows(padded, weight.shape[2:], stride, dilation)
    filters = weight.reshape(groups, -1, weight[0].size)  # [group, out, in and tap]
    columns = patches.reshape(len(x), groups, weight[0].size, -1)  # [n, group, in and tap, pixel]
    y = filters @ columns + (0 if bias is None else bias.reshape(groups, -1, 1))

    def backward(dy: Array) -> Gradients:
        dy = dy.reshape(y.shape)
        dweight = (dy @ columns.mT).sum(axis=0).reshape(weight.shape)
        dbias = dy.sum(axis=(0, 3)).ravel()
        dpatches = (filters.mT @ dy).reshape(patches.shape)
        (dx,) = pad_backward(*windows_backward(dpatches))
        return dx, dweight, dbias

    return y.reshape(len(x), len(weight), *patches.shape[3:]), backward


def same_padding(sizes: Sizes, kernel_size: Sizes, stride: Sizes, dilation: Sizes) -> Padding:
    """The padding that gives ⌈size / stride⌉ outputs. An odd row goes at the end."""
    totals = [
        max((n - 1) // s * s + d * (k - 1) + 1 - n, 0)
        for n, k, s, d in zip(sizes, kernel_size, stride, dilation, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Sizes = (1, 1),
    padding: Padding = ((0, 0), (0, 0)),
    output_padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    groups: int = 1,
) -> Result:
    """A convolution with its passes swapped: y is that one's dx, and dx is its y."""

    def convolve(image: Array) -> Result:
        none = [(0, 0)] * len(stride)
        return conv(image, weight, stride=stride, padding=none, dilation=dilation, groups=groups)

    axes = zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True)
    sizes = [(n - 1) * s + d * (k - 1) + 1 for n, k, s, d in axes]
    _, conv_backward = convolve(np.zeros((len(x), weight.shape[1] * groups, *sizes)))
    whole, pad_backward = pad(conv_backward(x)[0], [(0, extra) for extra in output_padding])
    y = crop(whole, padding) + (0 if bias is None else bias.reshape(-1, *[1] * len(sizes)))
    if not y.size:
        raise ValueError(f"no output: the padding crops all of {whole.shape[2:]}")

    def backward(dy: Array) -> Gradients:
        dwhole, _ = pad(dy, padding)
        dx, conv_backward = convolve(*pad_backward(dwhole))
        return dx, conv_backward(x)[1], dy.sum(axis=(0, *range(2, dy.ndim)))

    return y, backward
