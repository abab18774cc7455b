"""A layer with an x and a dy to try it on, and drawn networks."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from support.sizes import BATCHES, FEW, image

import cnn

LARGEST_TENSOR = 40_000  # values: the batch shrinks to fit


class Case(NamedTuple):
    layer: cnn.Layer
    x: np.ndarray
    dy: np.ndarray

    def __repr__(self):
        return f"Case({getattr(self.layer, 'source', self.layer)}, x of shape {self.x.shape})"


def randomise(layer, rng):
    """Gives random values to what starts as zeros and ones, which would hide faults."""
    state = layer.state_dict()
    for key, value in state.items():
        if value.ndim == 1 or (value.ndim and (value == 1).all()):
            state[key] = rng.uniform(0.5, 2, value.shape)
            state[key] *= 1 if key.endswith("var") else rng.choice([-1, 1], value.shape)
    layer.load_state_dict(state)


def make_case(layer, shape, seed=0):
    rng = np.random.default_rng(seed)
    cnn.Sequential(layer, input_shape=shape[1:], seed=seed)
    randomise(layer, rng)
    x = 3 * rng.standard_normal(shape, np.float32)
    dy = rng.standard_normal((shape[0], *layer.output_shape(shape[1:])), np.float32)
    return Case(layer, x, dy)


@st.composite
def cases(draw, entries, largest=LARGEST_TENSOR):
    layer, shape = draw(entries)
    try:
        size = max(math.prod(shape), math.prod(layer.output_shape(shape)))
    except ValueError:
        assume(False)
    batch = max(min(draw(BATCHES), largest // size), layer.min_batch(shape))
    return make_case(layer, (batch, *shape), draw(st.integers(0, 99)))


@st.composite
def networks(draw):
    """Layers in any order, which meets every fusion and every near miss of one."""

    def convolve(outputs=None):
        kernel, stride = draw(st.sampled_from([(3, 1), (5, 1), (1, 1), (2, 1), (3, 2)]))
        outputs, stride = (draw(FEW | st.just(24)), stride) if outputs is None else (outputs, 1)
        return cnn.Conv2d(None, outputs, kernel, stride, "same", bias=draw(st.booleans()))

    def norm():
        return cnn.BatchNorm2d(None, eps=0.1)

    def block(channels):
        depthwise = cnn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        choices = [
            [convolve(), cnn.ReLU(), cnn.MaxPool2d(2, ceil_mode=True)],
            [convolve(), cnn.MaxPool2d(2, ceil_mode=True), norm(), cnn.ReLU()],
            [convolve(), norm(), cnn.ReLU(), convolve()],
            [norm(), cnn.ReLU(), cnn.MaxPool2d(2, ceil_mode=True)],
            [cnn.Sequential(convolve(), norm()), cnn.Sequential(cnn.ReLU())],
            [depthwise, norm(), cnn.ReLU()],
            [cnn.Residual(cnn.Sequential(convolve(channels), norm())), cnn.ReLU()],
            [cnn.Residual(cnn.ReLU(), convolve(channels))],
            [convolve()],
            [norm()],
            [cnn.ReLU()],
            [cnn.GELU()],
            [cnn.MaxPool2d(3, 2, 1)],
            [cnn.AvgPool2d(2, ceil_mode=True)],
            [cnn.Dropout2d(0.2)],
            [cnn.Normalize(0.5, 2)],
        ]
        return draw(st.sampled_from(choices))

    shape, layers = image(draw, draw(FEW)), []
    assume(min(shape[:2]) < 8 or shape[2] not in (1, 3, 4))  # refused, as if channels came last
    for _ in range(draw(st.integers(1, 4))):
        layers += block(cnn.Sequential(*layers).output_shape(shape)[0])
    middles = [[cnn.ReLU()], [cnn.BatchNorm1d(None, eps=0.1), cnn.ReLU(), cnn.Dropout()], []]
    layers += draw(st.sampled_from([[], [cnn.AdaptiveAvgPool2d(1)]]))
    layers += [cnn.Flatten(), cnn.Linear(None, draw(FEW)), *draw(st.sampled_from(middles))]
    model = cnn.Sequential(*layers, cnn.Linear(None, 10))
    for layer in layers:
        layer.frozen = draw(st.integers(0, 7)) == 7
    return model, shape
