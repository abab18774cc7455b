"""Compares a layer's backward pass with central differences, in float64."""

import copy
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from cnn.arrays import Array, as_batch
from cnn.layers.base import Layer
from cnn.parameter import Parameter
from cnn.plan.sessions import Training

FLOAT64 = np.dtype(np.float64)
STEPS = (1e-6, 1e-8, 1e-4)  # the later ones get a say where a kink or rounding spoils the first


class GradientError(ValueError):
    """A backward pass disagrees with its forward pass."""


def check_gradients(
    layer: Layer, x: ArrayLike, *, tolerance: float = 1e-4, entries: int = 24, seed: int = 0
) -> dict[str, float]:
    """Checks dx (named "x") and each trainable parameter's gradient, on a copy of `layer`.

    Returns each one's error, relative to its largest entry, or raises a GradientError that names
    those above `tolerance`. Of a large array, `entries` are drawn and tried one by one.
    """
    batch = as_batch(x)
    inputs = np.array(batch / 255 if batch.dtype == np.uint8 else batch, FLOAT64)
    if not len(inputs) or not np.isfinite(inputs).all():
        raise ValueError("check_gradients needs at least one sample, and finite values")
    twin = _float64_copy(layer, inputs)
    session, rng = Training(twin, inputs.shape, FLOAT64), np.random.default_rng(seed)
    masks, dy = twin.random_state(), rng.standard_normal(session.output_shape)

    def output() -> Array:
        twin.load_random_state(masks)
        return session.forward(inputs)

    noise = 1e-15 * float(np.linalg.norm(output() * dy))
    analytic = {"x": session.backward(dy), **twin.grads}
    arrays = {"x": inputs} | {key: p.value for key, p in twin._trainable().items()}
    errors = {}
    for name, array in arrays.items():
        gradient = analytic[name]
        chosen = rng.choice(array.size, min(entries, array.size), replace=False)
        places = [np.unravel_index(i, array.shape) for i in {*chosen, np.abs(gradient).argmax()}]
        errors[name] = float(
            np.max([_error(output, dy, array, p, gradient, noise, tolerance) for p in places])
        )
    if wrong := [f"{n} (by {e:.2g})" for n, e in errors.items() if not e <= tolerance]:
        raise GradientError(
            f"{type(layer).__name__} has a wrong gradient for {', '.join(wrong)}, "
            "relative to central differences"
        )
    return errors


def _float64_copy(layer: Layer, x: Array) -> Layer:
    twin = copy.deepcopy(layer)
    twin._build(x.shape[1:])
    for _, leaf in twin._leaves():
        for name, p in leaf._parameters.items():
            if p.storage.dtype.kind == "f":
                leaf._parameters[name] = Parameter(
                    p.value.astype(FLOAT64), p.learned, p.convolution
                )
    return twin


def _error(
    output: Callable[[], Array],
    dy: Array,
    array: Array,
    place: tuple[np.intp, ...],
    gradient: Array,
    noise: float,
    tolerance: float,
) -> float:
    """How far one entry of `gradient` is from the slope of sum(output * dy)."""
    start, claimed, best = float(array[place]), float(gradient[place]), np.inf
    if not np.isfinite(claimed):
        return np.inf
    for relative_step in STEPS:
        step, sides = relative_step * max(1, abs(start)), []
        for value in (start + step, start - step):
            array[place] = value
            sides.append(output())
        array[place] = start
        slope = float(((sides[0] - sides[1]) * dy).sum()) / (2 * step)
        scale = max(
            float(np.abs(gradient).max()), abs(slope), 10 * noise / step / tolerance, 1e-300
        )
        best = min(best, abs(slope - claimed) / scale)
        if best <= tolerance:
            return best
    # On a kink, such as ReLU at 0 or a tie in a maximum, any slope between its two sides is right.
    middle = output()
    up, down = (float(((side - middle) * dy).sum()) / step for side in sides)
    margin = tolerance * scale
    on_kink = abs(up + down) > 0.01 * scale
    return (
        0.0 if on_kink and min(up, -down) - margin <= claimed <= max(up, -down) + margin else best
    )
