"""JAX: the whole step under one `jit`, channels last, with its buffers donated."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders import LR, MOMENTUM, WEIGHT_DECAY, Call, Case
from benchmarks.networks import Layer

Tree = dict[str, Any]


def _load(case: Case) -> tuple[Tree, Tree]:
    """The parameters (HWIO and [in, out]) and batch norm's running statistics."""
    parameters, statistics = {}, {}
    for key, value in case.described.state_dict().items():
        if "running" in key:
            statistics[key] = jnp.array(value)
        elif value.ndim:
            parameters[key] = jnp.array(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T)
    return parameters, statistics


def _chain(layers: list[Layer], state: Tree, x: Any, training: bool, prefix: str = "") -> Any:
    """Apply `layers` to NHWC `x`. Training replaces the running statistics in `state`."""
    for index, layer in enumerate(layers):
        key, options = f"{prefix}{index}.", layer.options
        match layer.kind:
            case "Conv2d":
                x = jax.lax.conv_general_dilated(
                    x,
                    state[key + "weight"],
                    window_strides=[options["stride"]] * 2,
                    padding=[(options["padding"],) * 2] * 2,
                    dimension_numbers=("NHWC", "HWIO", "NHWC"),
                    feature_group_count=options["groups"],
                )
            case "Linear":
                x = x @ state[key + "weight"]
            case "BatchNorm2d":
                x = _normalize(state, key, x, training)
            case "ReLU":
                x = jax.nn.relu(x)
            case "MaxPool2d" if options == {"kernel_size": 2, "stride": 2}:
                x = _max_pool(x)
            case "AdaptiveAvgPool2d":
                x = x.mean((1, 2), keepdims=True)
            case "Flatten":
                x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
            case "Residual":
                body, shortcut = (
                    _chain(layer.branches.get(name, []), state, x, training, f"{key}{name}.")
                    for name in ("body", "shortcut")
                )
                x = body + shortcut
            case _:
                raise NotImplementedError(layer)
        if "bias" in layer.weights:
            x = x + state[key + "bias"]
    return x


def _max_pool(x: Any) -> Any:
    """2×2, by reshaping: about 15% off a small network's step, against `reduce_window`."""
    batch, rows, columns = len(x), x.shape[1] // 2, x.shape[2] // 2
    x = x[:, : 2 * rows, : 2 * columns].reshape(batch, rows, 2, columns, 2, -1)
    top, bottom = (jnp.maximum(x[:, :, row, :, 0], x[:, :, row, :, 1]) for row in (0, 1))
    return jnp.maximum(top, bottom)


def _normalize(state: Tree, key: str, x: Any, training: bool) -> Any:
    mean_key, variance_key = key + "running_mean", key + "running_var"
    mean, variance = state[mean_key], state[variance_key]
    if training:
        count = x.size // x.shape[-1]
        mean = x.mean((0, 1, 2))
        variance = (x * x).mean((0, 1, 2)) - mean * mean
        state[mean_key] = 0.9 * state[mean_key] + 0.1 * mean
        state[variance_key] = 0.9 * state[variance_key] + 0.1 * count / (count - 1) * variance
    return (x - mean) * (state[key + "weight"] * jax.lax.rsqrt(variance + 1e-5))


def train(case: Case) -> Call:
    def loss_of(parameters: Tree, statistics: Tree, x: Any, labels: Any) -> tuple[Any, Tree]:
        state = parameters | statistics
        logits = _chain(case.described.layers, state, x.transpose(0, 2, 3, 1), training=True)
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)
        return -picked.mean(), {key: state[key] for key in statistics}

    def update(carried: tuple[Tree, Tree, Tree], x: Any, labels: Any) -> Any:
        parameters, statistics, velocity = carried
        (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(
            parameters, statistics, x, labels
        )
        velocity = {
            key: MOMENTUM * velocity[key] + gradients[key] + WEIGHT_DECAY * value
            for key, value in parameters.items()
        }
        parameters = {key: value - LR * velocity[key] for key, value in parameters.items()}
        return (parameters, statistics, velocity), loss

    compiled = jax.jit(update, donate_argnums=0)
    parameters, statistics = _load(case)
    carried = parameters, statistics, jax.tree.map(jnp.zeros_like, parameters)
    x, labels = case.x(), case.targets().astype(np.int32)

    def step() -> float:
        nonlocal carried
        carried, loss = compiled(carried, x, labels)
        return float(loss)

    return step


def infer(case: Case) -> Call:
    parameters, statistics = _load(case)
    forward = partial(_chain, case.described.layers, parameters | statistics, training=False)
    compiled, x = jax.jit(lambda x: forward(x.transpose(0, 2, 3, 1))), case.x()
    return lambda: np.asarray(compiled(x))
