"""Products that skip the zeros of their input."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference
from support.cases import make_case
from support.checks import (
    SPLITS,
    assert_all_close,
    assert_same_bits,
    passes,
    skip_if_missing,
    split,
)
from support.sizes import two

import cnn
from cnn.lower.conv.methods import forcing


def thinned(array, density, zero=0.0):
    """Only +0 is skipped, so -0 gives the same sums by the dense tile."""
    kept = np.random.default_rng(0).random(array.shape) < density
    return np.where(kept, array, array.dtype.type(zero))


@st.composite
def wide_layers(draw):
    inputs = draw(st.sampled_from([64, 1, 16, 21, 50, 120, 530]))
    outputs = draw(st.sampled_from([128, 48, 64, 80, 90, 112, 144, 160, 176, 192, 210]))
    if draw(st.integers(0, 3)) == 0:
        return cnn.Linear(outputs, inputs), (draw(st.integers(16, 110)), outputs)
    kernel, groups = two(draw, 1, 3) if inputs < 100 else 1, draw(st.sampled_from([1, 1, 2]))
    geometry = kernel, draw(st.integers(1, 2)), draw(st.integers(0, 1))
    kind = draw(st.sampled_from([cnn.Conv2d, cnn.Conv2d, cnn.ConvTranspose2d]))
    layer = kind(inputs * groups, outputs * groups, *geometry, groups=groups)
    return layer, (draw(st.integers(1, 2)), inputs * groups, draw(st.integers(3, 6)), 19)


@pytest.mark.kernels
@settings(max_examples=settings().max_examples // 2)
@given(case=wide_layers(), density=st.sampled_from([0.2, 0.0, 0.45]), how=SPLITS)
def test_skipping_matches_the_reference_and_the_dense_tiles_bits(kernel_set, case, density, how):
    layer, x, dy = make_case(*case)
    sparse, dense = ([thinned(one, density, zero) for one in (x, dy)] for zero in (0.0, -0.0))
    with forcing("direct"), split(*how):
        results = passes(copy.deepcopy(layer), *sparse)
        assert_same_bits(results, passes(copy.deepcopy(layer), *dense))
    assert_all_close(results, reference.passes(layer, *sparse), 1e-5)


@pytest.mark.parametrize("method", ["direct", "direct, bfloat16"])
@pytest.mark.parametrize("channels", [64, 600])
def test_a_residual_and_a_relu_come_after_the_sums(kernel_set, method, channels):
    skip_if_missing(method)
    block = cnn.Sequential(cnn.Residual(cnn.Conv2d(channels, channels, 1)), cnn.ReLU())
    block, x, dy = make_case(block, (1, channels, 5, 7))
    with forcing(method):
        sparse, dense = (passes(block, thinned(x, 0.2, zero), dy) for zero in (0.0, -0.0))
    assert_same_bits(sparse, dense)


@pytest.mark.parametrize("method", ["direct", "direct, bfloat16"])
@pytest.mark.parametrize("channel", [0, 99])
def test_a_zero_times_an_infinity_is_nan(kernel_set, method, channel):
    skip_if_missing(method)
    layer, x, dy = make_case(cnn.Conv2d(100, 256, 1), (1, 100, 8, 8))
    x, weight = thinned(x, 0.1), layer.weight.copy()
    x[:, channel], x[..., 7, 7], weight[200, channel], dy[:, 3, 7, 7] = 0, 0, np.inf, np.inf
    layer.weight = weight
    with forcing(method):
        results = passes(layer, x, dy)
    assert np.unique(np.argwhere(np.isnan(results["y"]))[:, 1]).tolist() == [200]
    assert np.isnan(results["y"][:, 200]).all() and np.isnan(results["weight"][3]).all()
