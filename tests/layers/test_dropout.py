import numpy as np
import pytest

import cnn

ONES = np.ones((64, 9, 12, 12), np.float32)


def masks(layer, seed=0, calls=1):
    model = cnn.Sequential(layer, seed=seed)
    return np.stack([model.forward(ONES) for _ in range(calls)])


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_the_share_dropped_is_p_and_the_rest_is_scaled_up(p):
    y = masks(cnn.Dropout(p))
    assert (y == 0).mean() == pytest.approx(p, abs=0.006)
    np.testing.assert_allclose(y[y != 0], 1 / (1 - p), 1e-6)


@pytest.mark.parametrize("axis", range(5), ids=["call", "sample", "channel", "row", "column"])
def test_neighbours_are_independent(axis):
    signs = masks(cnn.Dropout(0.5), calls=3) - 1
    assert abs((signs * np.roll(signs, 1, axis)).mean()) < 0.01


def test_dropout2d_drops_whole_channels_of_each_sample():
    (y,) = masks(cnn.Dropout2d(0.25))
    assert (y == y[..., :1, :1]).all()
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.06)
    assert (y != y[:1]).any() and (y != y[:, :1]).any()


def test_the_seed_alone_fixes_the_masks(kernel_set):
    first = masks(cnn.Dropout(), seed=1)
    cnn.core.runtime.use_kernel_set(cnn.core.runtime.supported_kernel_sets()[-1])
    assert (masks(cnn.Dropout(), seed=1) == first).all()
    assert (masks(cnn.Dropout(), seed=2) != first).any()


def test_each_use_of_one_layer_has_its_own_mask():
    dropout = cnn.Dropout(0.5)
    model = cnn.Sequential(dropout, dropout, seed=0)
    y = model.forward(ONES)
    assert (y != 0).mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(model.backward(ONES), y)


def test_random_state_rewinds_the_masks_and_inference_leaves_it_alone():
    layer = cnn.Dropout()
    state = layer.random_state()
    first = layer.forward(ONES)
    layer.load_random_state(state)
    np.testing.assert_array_equal(layer(ONES), ONES)
    np.testing.assert_array_equal(layer.forward(ONES), first)
    assert layer.state_dict() == {}


def test_stochastic_depth_drops_whole_samples_forward_and_backward():
    model = cnn.Sequential(cnn.StochasticDepth(0.25), seed=0)
    ones = np.ones((2000, 19, 2), np.float32)
    y = model.forward(ones)
    assert (y == y[:, :1, :1]).all()
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert y.max() == pytest.approx(1 / 0.75)
    np.testing.assert_array_equal(model.backward(ones), y)
