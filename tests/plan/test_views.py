"""A lone layer may look at its batch in another way, and nothing shows it."""

import copy

import numpy as np
import pytest
from support import reference
from support.checks import assert_all_close, assert_same_bits, channels_last, passes
from support.table import make_case

import cnn
from cnn.plan.views import is_channels_last, training_view

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("layer", [cnn.BatchNorm2d(None), cnn.MaxPool2d(2)], ids=repr)
@pytest.mark.parametrize(
    ("batch", "channels", "stacked"), [(64, 1, 8), (12, 2, 4), (7, 1, 7), (50, 1, 25), (37, 2, 1)]
)
def test_samples_with_few_channels_are_stacked(kernel_set, layer, batch, channels, stacked):
    layer, x, dy = make_case(copy.deepcopy(layer), (batch, channels, 5, 6))
    x += np.arange(batch, dtype=np.float32)[:, None, None, None]
    assert training_view(layer, x).stacked == stacked
    twin, state = copy.deepcopy(layer), layer.state_dict()
    expected = reference.passes(layer, x, dy)
    if state:
        state |= reference.running_statistics(layer, x)
    actual = passes(layer, x, dy)
    assert_all_close(actual, expected)
    assert_all_close(layer.state_dict(), state)
    moved = passes(twin, channels_last(x), channels_last(dy))
    assert_same_bits(moved, actual)
    assert channels == 1 or (is_channels_last(moved["y"]) and is_channels_last(moved["dx"]))


@pytest.mark.parametrize("arrange", [channels_last, np.asarray])
def test_an_activation_follows_a_channels_last_x_with_dy_in_any_layout(kernel_set, arrange):
    layer, x, dy = make_case(cnn.GELU(), (3, 5, 4, 7))
    results = passes(layer, channels_last(x), arrange(dy))
    assert_all_close(results, reference.passes(layer, x, dy))
    assert is_channels_last(results["y"])
