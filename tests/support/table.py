"""The table of layers. An entry draws (layer, the shape of one sample); every property runs on it.

The sizes lie on both sides of the kernels' edges: vectors of 4, 8 and 16 lanes; panels of 8, 16 and
64 columns; tiles of 3, 4, 6 and 9 rows; Winograd's tiles of 2 and 4, blocks of 32 and 64;
strips of 6 to 10 pixels; dot products in runs of 1024 inputs and 66 samples; gathered panels from
24 rows and 256 deep.
"""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import cnn


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


CHANNELS = st.sampled_from([*around(2, 4, 8, 16, 32, 48, 64), 12, 24, 80, 129])
FEW = st.sampled_from(around(2, 4, 8, 16))
FEATURES = st.sampled_from(around(2, 4, 8, 16, 64, 256, 1024, 2048))
BATCHES = st.sampled_from([*range(1, 11), *around(13, 16, 24, 32, 65, 67), 133, 257])
SIDES = st.one_of(st.integers(1, 13), st.sampled_from([16, 17, 28, 33]))
LARGEST_TENSOR = 40_000  # values: the batch shrinks to fit

LAYERS = {}


def entry(function):
    LAYERS[function.__name__] = st.composite(function)()
    return function


def two(draw, low, high):
    return draw(st.integers(low, high)), draw(st.integers(low, high))


def image(draw, channels=None):
    return channels or draw(CHANNELS), draw(SIDES), draw(SIDES)


def any_shape(draw):
    return draw(st.tuples(CHANNELS, SIDES, SIDES) | st.tuples(FEATURES) | st.tuples(FEW, SIDES))


def convolution(draw, inputs, outputs, groups=1):
    kernel = draw(st.sampled_from([(3, 3), (1, 1), two(draw, 1, 5), (7, 2)]))
    stride, dilation = (draw(st.sampled_from([1, two(draw, 1, 3)])) for _ in range(2))
    padding = draw(st.sampled_from([two(draw, 0, 4), "same", "valid"]))
    bias = draw(st.booleans())
    layer = cnn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias)
    return layer, image(draw, inputs)


@entry
def dense_convolution(draw):
    return convolution(draw, draw(CHANNELS), draw(CHANNELS))


@entry
def first_convolution(draw):
    return convolution(draw, draw(st.integers(1, 8)), draw(FEW))


@entry
def narrowing_convolution(draw):
    inputs, outputs = draw(CHANNELS), draw(st.integers(1, 3))
    layer = cnn.Conv2d(inputs, outputs, two(draw, 1, 7), two(draw, 1, 3), two(draw, 0, 3))
    return layer, image(draw, inputs)


@entry
def strip_convolution(draw):
    inputs, outputs = (draw(st.sampled_from([1, 3, 4, 2, 7, 8, 16])) for _ in range(2))
    kernel = draw(st.sampled_from([3, 5, 1, 2])), draw(st.sampled_from([3, 5]))
    layer = cnn.Conv2d(inputs, outputs, kernel, padding=two(draw, 0, 3), bias=draw(st.booleans()))
    return layer, (inputs, draw(SIDES), draw(st.integers(6, 30)))


@entry
def grouped_convolution(draw):
    groups = draw(st.integers(2, 5))
    return convolution(draw, groups * draw(FEW), groups * draw(FEW), groups)


@entry
def depthwise_convolution(draw):
    channels = draw(CHANNELS)
    return convolution(draw, channels, channels * draw(st.sampled_from([1, 1, 2])), channels)


@entry
def square_depthwise_convolution(draw):
    channels, kernel = draw(CHANNELS), draw(st.sampled_from([3, 5, 7]))
    stride, padding = draw(st.integers(1, 2)), draw(st.integers(0, kernel // 2))
    return cnn.Conv2d(channels, channels, kernel, stride, padding, 1, channels), image(
        draw, channels
    )


@entry
def depthwise_convolution_in_a_model(draw):
    """Only there are its channels padded."""
    layer, shape = draw(LAYERS["depthwise_convolution"])
    return cnn.Sequential(layer), shape


@entry
def winograd_convolution(draw):
    inputs, outputs = (draw(st.sampled_from([16, 17, 8, *around(32, 64), 80])) for _ in range(2))
    kernel, padding = draw(st.sampled_from([3, 5])), two(draw, 0, 5)
    layer = cnn.Conv2d(inputs, outputs, kernel, padding=padding, bias=draw(st.booleans()))
    return layer, (inputs, *two(draw, 6, 18))


@entry
def linear(draw):
    inputs = draw(FEATURES)
    return cnn.Linear(inputs, draw(CHANNELS | st.just(257)), draw(st.booleans())), (inputs,)


@entry
def flatten(draw):
    return cnn.Flatten(), any_shape(draw)


def window(draw):
    kernel = two(draw, 1, 5)
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    stride = draw(st.sampled_from([None, two(draw, 1, 4)]))
    return kernel, stride, padding


@entry
def halving_pool(draw):
    kind = draw(st.sampled_from([cnn.MaxPool2d, cnn.AvgPool2d]))
    return kind(2, ceil_mode=draw(st.booleans())), image(draw)


@entry
def max_pool(draw):
    layer = cnn.MaxPool2d(*window(draw), two(draw, 1, 2), ceil_mode=draw(st.booleans()))
    _, *sides = shape = image(draw)
    assume(min(sides) > 1 or layer.dilation == (1, 1))  # else a window could miss the image
    return layer, shape


@entry
def average_pool(draw):
    options = draw(st.booleans()), draw(st.booleans()), draw(st.sampled_from([None, None, 3]))
    return cnn.AvgPool2d(*window(draw), *options), image(draw)


@entry
def adaptive_pool(draw):
    sizes = st.sampled_from([1, 1, 2, 3, 7, None])
    return cnn.AdaptiveAvgPool2d((draw(sizes), draw(sizes))), image(draw)


@entry
def rectifier(draw):
    layers = [cnn.ReLU(), cnn.ReLU6(), cnn.LeakyReLU(), cnn.LeakyReLU(-2)]
    return draw(st.sampled_from(layers)), any_shape(draw)


@entry
def smooth_activation(draw):
    layers = [cnn.Sigmoid(), cnn.Tanh(), cnn.SiLU(), cnn.GELU(), cnn.GELU("tanh")]
    return draw(st.sampled_from(layers)), any_shape(draw)


@entry
def softmax(draw):
    return cnn.Softmax(1), any_shape(draw)


@entry
def dropout(draw):
    p = draw(st.sampled_from([0.5, 0.1, 0, 1]))
    if draw(st.booleans()):
        return cnn.Dropout2d(p), image(draw)
    return cnn.Dropout(p), any_shape(draw)


@entry
def batch_norm(draw):
    shape = any_shape(draw)
    kind = cnn.BatchNorm2d if len(shape) == 3 else cnn.BatchNorm1d
    momentum = draw(st.sampled_from([0.1, 1, None]))
    layer = kind(shape[0], draw(st.sampled_from([1e-3, 0.5])), momentum, draw(st.booleans()))
    layer.frozen = draw(st.integers(0, 3)) == 3
    return layer, shape


@entry
def batch_norm_in_a_model(draw):
    """Alone, it mostly runs on other kernels."""
    layer, shape = draw(LAYERS["batch_norm"])
    return cnn.Sequential(layer), shape


@entry
def normalize(draw):
    shape = any_shape(draw)
    count = draw(st.sampled_from([shape[0], 1]))
    return cnn.Normalize(np.linspace(-1, 2, count), np.linspace(0.3, 3, count)), shape


@entry
def residual(draw):
    shape = image(draw, draw(FEW))
    outputs, stride = draw(st.sampled_from([(shape[0], 1), (draw(FEW), 2)]))
    body = cnn.Sequential(cnn.Conv2d(None, outputs, 3, stride, 1), cnn.Tanh())
    return cnn.Residual(body, cnn.Conv2d(None, outputs, 1, 2) if stride == 2 else None), shape


@entry
def sequential(draw):
    features = cnn.Sequential(cnn.Conv2d(None, draw(FEW), 2, padding=1), cnn.SiLU())
    layers = features, cnn.Sequential(), cnn.Flatten(), cnn.Linear(None, draw(FEW))
    return cnn.Sequential(*layers), image(draw, draw(FEW))


class Case(NamedTuple):
    layer: cnn.Layer
    x: np.ndarray
    dy: np.ndarray

    def __repr__(self):
        return f"Case({self.layer!r}, x of shape {self.x.shape})"


def make_case(layer, shape, seed=0):
    """Gives the layer random weights and statistics, since zeros and ones would hide faults."""
    rng = np.random.default_rng(seed)
    cnn.Sequential(layer, input_shape=shape[1:], seed=seed)
    state = layer.state_dict()
    for key, value in state.items():
        if value.ndim == 1:
            state[key] = rng.uniform(0.5, 2, value.shape)
            state[key] *= 1 if key.endswith("var") else rng.choice([-1, 1], value.shape)
    layer.load_state_dict(state)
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
    for _ in range(draw(st.integers(1, 4))):
        layers += block(cnn.Sequential(*layers).output_shape(shape)[0])
    middles = [[cnn.ReLU()], [cnn.BatchNorm1d(None, eps=0.1), cnn.ReLU(), cnn.Dropout()], []]
    layers += draw(st.sampled_from([[], [cnn.AdaptiveAvgPool2d(1)]]))
    layers += [cnn.Flatten(), cnn.Linear(None, draw(FEW)), *draw(st.sampled_from(middles))]
    model = cnn.Sequential(*layers, cnn.Linear(None, 10))
    for layer in layers:
        layer.frozen = draw(st.integers(0, 7)) == 7
    return model, shape
