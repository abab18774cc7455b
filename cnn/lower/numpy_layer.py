"""Runs a user's NumPy layer between the compiled stages of a plan."""

import numpy as np

from cnn.core.arrays import Array, fill
from cnn.graph.node import Node
from cnn.plan.builder import Plan, Value


def numpy_layer(plan: Plan, node: Node, x: Value) -> Value:
    layer, dtype, parameters = node.arguments["layer"], plan.dtype, node.weights
    name, learned = type(layer).__name__, {k: p for k, p in parameters.items() if plan.learns(p)}
    y = plan.value(node.shape, x.needs_gradient or bool(learned))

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


LOWERINGS = {"numpy": numpy_layer}
