"""The linear layer, on which convolution and interpolation are built."""

import numpy as np

from cnn.reference.types import Array, Gradients, Result


def linear(x: Array, weight: Array, bias: Array | None = None, *, axis: int = -1) -> Result:
    """y[n,o] = bias[o] + Σ x[n,i] · weight[o,i], where i runs along `axis` and n over the rest."""
    x = np.moveaxis(x, axis, -1)
    y = x @ weight.T + (0 if bias is None else bias)

    def backward(dy: Array) -> Gradients:
        dy = np.moveaxis(dy, axis, -1)
        dx = np.moveaxis(dy @ weight, -1, axis)
        rows, drows = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        return dx, drows.T @ rows, drows.sum(axis=0)

    return np.moveaxis(y, -1, axis), backward
