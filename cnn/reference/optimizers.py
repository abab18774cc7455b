"""Optimisers. Each returns the new weight, and keeps what it must remember in `memory`."""

from typing import Any

import numpy as np

from cnn.reference.types import Array


def sgd(
    weight: Array,
    gradient: Array,
    memory: dict[str, Any],
    lr: float,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> Array:
    step = gradient + weight_decay * weight
    if momentum:
        velocity = momentum * memory["velocity"] + (1 - dampening) * step if memory else step
        memory["velocity"] = velocity
        step = step + momentum * velocity if nesterov else velocity
    return np.asarray(weight - lr * step)


def adam(
    weight: Array,
    gradient: Array,
    memory: dict[str, Any],
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> Array:
    """Steps by the gradient's running mean, over its running root mean square."""
    gradient, (first, second) = gradient + weight_decay * weight, betas
    memory["steps"] = memory.get("steps", 0) + 1
    memory["mean"] = first * memory.get("mean", 0) + (1 - first) * gradient
    memory["square"] = second * memory.get("square", 0) + (1 - second) * gradient**2
    # Both averages began at zero, which these divisions make up for.
    mean = memory["mean"] / (1 - first ** memory["steps"])
    square = memory["square"] / (1 - second ** memory["steps"])
    return np.asarray(weight - lr * mean / (np.sqrt(square) + eps))


def adamw(
    weight: Array,
    gradient: Array,
    memory: dict[str, Any],
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> Array:
    """Adam, with a decay that shrinks the weight itself instead of adding to its gradient."""
    return adam(weight * (1 - lr * weight_decay), gradient, memory, lr, betas, eps)


def clip_norm(gradients: list[Array], largest: float) -> list[Array]:
    """Scales all gradients down together, so that their norm is at most `largest`."""
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients))
    return [gradient * min(1, largest / (norm + 1e-6)) for gradient in gradients]
