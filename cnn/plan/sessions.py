"""Plans made ready to run, for inference and for training by hand."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from cnn.core import runtime
from cnn.core.arguments import Shape
from cnn.core.arrays import FLOAT32, Array, as_port
from cnn.core.parameter import mark_changed
from cnn.core.runtime import clock
from cnn.plan.builder import Plan, Value
from cnn.plan.views import empty_channels_last, is_channels_last

if TYPE_CHECKING:
    from cnn.nn.base import Layer


def start_plan(
    layer: Layer,
    shape: Shape,
    *,
    training: bool,
    input_gradient: bool = False,
    dtype: np.dtype[Any] = FLOAT32,
    planar: bool = False,
    with_loss: bool = False,
) -> tuple[Plan, Value, Value]:
    """A plan that reads a batch of `shape` from port 0 and runs `layer`; its x and y."""
    sample = shape[1:]
    if not planar:  # else the caller has, since it knows the real shape
        layer._build(sample)
    if dtype == FLOAT32:
        kernels = runtime.kernels_for(
            leaf.output_shape(given)[0]
            for _, leaf, given in layer._walk(sample)
            if leaf._is_convolution
        )
    else:
        kernels = runtime.load_kernels("float64")
    plan = Plan(kernels, dtype, shape[0], training)
    plan.planar = planar
    plan.padded = with_loss or (not planar and layer._needs_padding(plan))

    def read() -> Value:
        return plan.read(layer._input(plan, shape[1:], input_gradient), 0, shape[1:])

    # A later `backward` has no x at its port.
    x = read() if input_gradient else plan.remakable(read)
    plan.name = type(layer).__name__
    return plan, x, layer._lower(plan, x)


class Inference:
    """Runs a layer on up to `capacity` samples, for one thread at a time."""

    def __init__(self, layer: Layer, capacity: int, shape: Shape) -> None:
        plan, _, y = start_plan(layer, (capacity, *shape), training=False)
        plan.write(y, 1)
        self.setup, self.program = plan.compile(plan.setup, plan.take_steps())
        self.output_shape = y.shape
        self._parameters = list(layer._named_parameters().values())
        self._versions: list[int] | None = None
        self.checked = -1

    def refresh(self) -> None:
        """Packs the weights again if any has changed."""
        now, versions = clock.weights, [parameter.version for parameter in self._parameters]
        if versions != self._versions:
            self._versions = None
            self.setup.run(1)
        self._versions, self.checked = versions, now


class Training:
    """A forward pass that keeps what the backward pass needs."""

    def __init__(
        self, layer: Layer, shape: Shape, dtype: np.dtype[Any] = FLOAT32, planar: bool = False
    ) -> None:
        plan, x, y = start_plan(
            layer, shape, training=True, input_gradient=True, dtype=dtype, planar=planar
        )
        plan.write(y, 1)
        forward = [*plan.setup, *plan.take_steps()]
        dy = plan.remakable(lambda: plan.read(plan.value(y.shape), 0))
        dx = plan.add_backward(y, dy, x)
        assert dx is not None
        plan.write(dx, 1, shape[1:])
        self.programs = plan.compile(forward, plan.take_steps())
        self.input_shape, self.output_shape = shape, (shape[0], *y.shape)
        self.dtype, self.bytes = dtype, plan.bytes
        self.learned, self.changed = plan.learned, plan.changed
        self._weights = [p for p in layer._named_parameters().values() if p.learned]
        self._versions: list[int] = []

    def forward(self, x: Array) -> Array:
        self._versions = [weight.version for weight in self._weights]
        try:
            return self._run(0, x, self.output_shape)
        finally:
            mark_changed(self.changed)

    def backward(self, dy: Array) -> Array:
        if self._versions != [weight.version for weight in self._weights]:
            raise RuntimeError("the weights have changed since forward: call forward(x) again")
        dx = self._run(1, dy.reshape(self.output_shape), self.input_shape)
        for parameter in self.learned:
            parameter.last_gradient = parameter.view(parameter.gradient.copy())
        return dx

    def _run(self, section: int, source: Array, shape: Shape) -> Array:
        if len(shape) == 4 and is_channels_last(source):
            # Channels-last in, channels-last out, as in PyTorch: neither needs transposing.
            result = empty_channels_last(shape, self.dtype)
        else:
            result = np.empty(shape, self.dtype)
        self.programs[section].run(
            len(result), as_port(source, self.dtype), as_port(result, self.dtype)
        )
        return result


def largest_inference_batch(layer: Layer, shape: Shape) -> int:
    """How many samples run at once: bounded in memory, and in time so that Ctrl-C answers."""
    sizes = [math.prod(leaf.output_shape(sample)) for _, leaf, sample in layer._walk(shape)]
    limit = min(2**23 // max([math.prod(shape), *sizes]), 2**33 // (layer.flops(shape) + 1))
    return max(1, min(limit, 256))
