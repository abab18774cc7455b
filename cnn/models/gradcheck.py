"""Compares a layer's backward pass with central differences, in float64."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cnn.core.arguments import number, whole_number
from cnn.core.arrays import Array, as_batches
from cnn.nn.base import Layer
from cnn.run.sessions import Training

FLOAT64 = np.dtype(np.float64)
STEPS = (1e-6, 1e-8, 1e-4)  # the later ones get a say where a kink or rounding spoils the first
NUDGE = 0.01  # of an array's largest value


class GradientError(ValueError):
    """A backward pass disagrees with its forward pass."""


def check_gradients(
    layer: Layer, x: Any, *, tolerance: float = 1e-4, entries: int = 24, seed: int = 0
) -> dict[str, float]:
    """Checks dx (named "x", or "x0", "x1") and each weight's gradient, on a copy of `layer`.

    Returns each one's error, relative to its largest entry, or raises a GradientError that names
    those above `tolerance`. Each array is moved as a whole, and `entries` of it one by one.
    The check is made a little way from x and the weights, which may lie on kinks: blank pixels
    and zero biases put every ReLU at 0, where it has no slope.
    """
    tolerance, entries = number("tolerance", tolerance, 1e-15), whole_number("entries", entries, 0)
    batches = as_batches(layer._inputs(x))
    inputs = [
        np.array(batch / 255 if batch.dtype == np.uint8 else batch, FLOAT64) for batch in batches
    ]
    if not len(inputs[0]) or not all(np.isfinite(batch).all() for batch in inputs):
        raise ValueError("check_gradients needs at least one sample, and finite values")
    twin = copy.deepcopy(layer)
    graph = twin.graph(*(batch.shape[1:] for batch in inputs), training=True)
    for parameter in graph.parameters():
        parameter.widen()
    # A stream apart from default_rng(seed), which may have made x: dy = x would hide a transpose.
    session, rng = Training(graph, len(inputs[0]), FLOAT64), np.random.default_rng(seed).spawn(1)[0]
    masks, dys = (
        twin.random_state(),
        [rng.standard_normal(shape) for shape in session.output_shapes],
    )
    names = [f"x{index}" for index in range(len(inputs))] if len(inputs) > 1 else ["x"]
    learned = {key: p for key, p in twin._trainable().items() if p in session.learned}
    arrays = dict(zip(names, inputs, strict=True)) | {key: p.value for key, p in learned.items()}
    for array in arrays.values():
        array += NUDGE * (np.abs(array).max() or 1) * rng.random(array.shape)

    def terms() -> Array:
        """Of the loss whose gradient `backward(dy)` claims to give."""
        twin.load_random_state(masks)
        outputs = session.forward(inputs)
        return np.concatenate([(y * dy).ravel() for y, dy in zip(outputs, dys, strict=True)])

    middle = terms()
    analytic = dict(zip(names, session.backward(dys), strict=True)) | twin.grads
    errors = {
        name: max(
            _error(terms, middle, array, analytic[name], direction, tolerance)
            for direction in _directions(analytic[name], entries, rng)
        )
        for name, array in arrays.items()
    }
    if wrong := [f"{n} (by {e:.2g})" for n, e in errors.items() if not e <= tolerance]:
        raise GradientError(
            f"{type(layer).__name__} has a wrong gradient for {', '.join(wrong)}, "
            "relative to central differences"
        )
    return errors


def _directions(gradient: Array, entries: int, rng: np.random.Generator) -> Iterator[Array]:
    """Unit vectors: one that moves every entry, and some that move a single one."""
    everything = rng.standard_normal(gradient.shape)
    yield everything / np.linalg.norm(everything)
    chosen = rng.choice(gradient.size, min(entries, gradient.size), replace=False)
    for index in {*chosen, np.abs(gradient).argmax()}:
        single = np.zeros(gradient.shape)
        single.flat[index] = 1
        yield single


def _error(
    terms: Callable[[], Array],
    middle: Array,
    array: Array,
    gradient: Array,
    direction: Array,
    tolerance: float,
) -> float:
    """How far the slope that `gradient` claims along `direction` is from the measured one."""
    if not np.isfinite(gradient).all():
        return math.inf
    start, claimed, best = array.copy(), float((gradient * direction).sum()), math.inf
    noise, largest = 1e-14 * float(np.linalg.norm(middle)), float(np.abs(gradient).max())
    for relative_step in STEPS:
        step, slopes = relative_step * max(1, float(np.abs(start * direction).max())), []
        for move in (step, -step):
            array[...] = start + move * direction
            slopes.append(float((terms() - middle).sum()) / move)
        array[...] = start
        central = sum(slopes) / 2
        scale = max(largest, abs(central), noise / step / tolerance, 1e-300)
        # A kink within the step lies on one side, and leaves the other side's slope right.
        best = min(best, *(abs(slope - claimed) / scale for slope in (central, *slopes)))
        if best <= tolerance:
            break
    return best
