"""Runs a user's NumPy layer between the compiled stages of a plan."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from cnn.core.arrays import Array
from cnn.plan.builder import Plan, Value

if TYPE_CHECKING:
    from cnn.nn.base import Layer


def lower(layer: Layer, plan: Plan, x: Value) -> Value:
    name, dtype, parameters = type(layer).__name__, plan.dtype, layer._parameters
    learned = layer._trainable() if plan.training else {}
    y = plan.value(tuple(layer.output_shape(x.shape)), x.needs_gradient or bool(learned))

    # User code gets copies, which it is free to change or keep.
    def copy_of(value: Value, samples: int) -> Array:
        return np.array(value.view(samples, dtype), order="C")

    def weights() -> dict[str, Array]:
        return {key: np.array(parameter.value) for key, parameter in parameters.items()}

    def forward(samples: int) -> None:
        result = layer.compute(copy_of(x, samples), **weights())
        fill(y.view(samples, dtype), result, f"{name}.compute's result (see output_shape)")

    def add_backward(dy: Value) -> None:
        dx = plan.value(x.shape)
        targets = {key: p.view(plan.gradient_of(p)) for key, p in learned.items()}

        def backward(samples: int) -> None:
            result = layer.gradient(copy_of(x, samples), copy_of(dy, samples), **weights())
            for_x, gradients = result if isinstance(result, tuple) else (result, {})
            fill(dx.view(samples, dtype), for_x, f"dx from {name}.gradient")
            for key, target in targets.items():
                if key not in gradients:
                    raise ValueError(f"{name}.gradient must return (dx, {{{key!r}: its gradient}})")
                fill(target, gradients[key], f"the gradient of {key} from {name}.gradient")

        plan.add_python(backward, x, dy, dx, what="backward")
        plan.send(x, dx)

    plan.add_python(forward, x, y)
    plan.on_backward(y, add_backward)
    return y


def fill(target: Array, result: Array, what: str) -> None:
    if result is None or np.shape(result) != target.shape:
        found = "is None" if result is None else f"has shape {np.shape(result)}"
        raise ValueError(f"{what} {found}, but must have shape {target.shape}")
    target[...] = result
