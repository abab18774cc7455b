"""Resizing: along each axis, a linear layer whose weights are fixed."""

import math
from collections.abc import Sequence

import numpy as np

from cnn.reference.linear import linear
from cnn.reference.types import Array, Gradients, Result, Sizes


def interpolate(
    x: Array,
    size: Sizes | None = None,
    scale_factor: Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = False,
) -> Result:
    """`mode` is "nearest", "nearest-exact" or "linear". Give `size` or `scale_factor`."""
    y, rules = x, []
    for axis, n in enumerate(x.shape[2:]):
        if scale_factor is not None:
            m, step = math.floor(n * scale_factor[axis]), 1 / scale_factor[axis]
        elif size is not None:
            m, step = size[axis], n / size[axis]
        y, rule = linear(y, blend(n, m, step, mode, bool(align_corners)), axis=2 + axis)
        rules.append(rule)

    def backward(dy: Array) -> Gradients:
        for rule in reversed(rules):
            dy = rule(dy)[0]
        return (dy,)

    return y, backward


def blend(n: int, m: int, step: float, mode: str, align_corners: bool) -> Array:
    """[m, n]: the share of each of n inputs in each of m outputs, which lie `step` apart."""
    outputs = np.arange(m)
    if mode != "linear":  # in float32, so that a place between two inputs falls as in PyTorch
        centre = 0.5 if mode == "nearest-exact" else 0
        places = np.floor(np.multiply(outputs + centre, step, dtype=np.float32))
    elif align_corners:
        places = np.linspace(0, n - 1, m)
    else:
        places = outputs if m == n else (outputs + 0.5) * step - 0.5
    distances = np.abs(np.clip(places, 0, n - 1)[:, None] - np.arange(n))
    return np.asarray(np.maximum(1 - distances, 0))
