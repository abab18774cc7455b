"""A lone layer may look at its batch in another way, and nothing shows it."""

import copy

import numpy as np
import pytest
from support import reference
from support.cases import make_case
from support.checks import assert_all_close, assert_same_bits, channels_last, passes, split

import cnn
from cnn.run.sessions import start_plan
from cnn.run.views import Lines, Planes, is_channels_last, view_for

pytestmark = pytest.mark.kernels


def training_view(layer, x):
    return view_for(layer.graph(x.shape[1:], training=True), x)


@pytest.mark.parametrize("layer", [cnn.AvgPool2d(3, 1), cnn.MaxPool2d(2)], ids=repr)
@pytest.mark.parametrize(
    ("batch", "channels", "stacked"), [(64, 1, 8), (12, 2, 4), (7, 1, 7), (50, 1, 25), (37, 2, 1)]
)
def test_samples_with_few_channels_are_stacked(kernel_set, layer, batch, channels, stacked):
    layer, x, dy = make_case(copy.deepcopy(layer), (batch, channels, 5, 6))
    assert training_view(layer, x).of(x).shape[1] == stacked * channels
    actual = passes(layer, x, dy)
    assert_all_close(actual, reference.passes(layer, x, dy))
    moved = passes(layer, channels_last(x), channels_last(dy))
    assert_same_bits(moved, actual)
    assert channels == 1 or (is_channels_last(moved["y"]) and is_channels_last(moved["dx"]))


@pytest.mark.parametrize("how", [("as shipped", 1), ("shared out", 3)], ids=str)
@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize(
    "shape", [(3, 5, 3, 5), (3, 5, 4, 4), (37, 2, 17), (2, 1, 33, 63), (1, 9, 65, 65)], ids=str
)
def test_batch_norm_takes_planes_where_they_lie(kernel_set, shape, arrange, how):
    kind = cnn.BatchNorm2d if len(shape) == 4 else cnn.BatchNorm1d
    layer, x, dy = make_case(kind(None), shape)
    x.T[...] += np.arange(len(x), dtype=np.float32)  # the partial sums then differ in origin
    x = arrange(x)
    transposed = arrange is channels_last and shape[1] > 2
    assert training_view(layer, x).planar == (x[0, 0].size >= 16 and not transposed)
    expected = reference.passes(layer, x, dy)
    state = layer.state_dict() | reference.running_statistics(layer, x)
    with split(*how):
        actual = passes(layer, x, dy)
    assert_all_close(actual, expected)
    assert_all_close(layer.state_dict(), state)
    assert shape[1] == 1 or is_channels_last(actual["y"]) == is_channels_last(x)


@pytest.mark.parametrize("arrange", [channels_last, np.asarray])
def test_an_activation_follows_a_channels_last_x_with_dy_in_any_layout(kernel_set, arrange):
    layer, x, dy = make_case(cnn.GELU(), (3, 5, 4, 7))
    results = passes(layer, channels_last(x), arrange(dy))
    assert_all_close(results, reference.passes(layer, x, dy))
    assert is_channels_last(results["y"])


@pytest.mark.parametrize("how", [("as shipped", 1), ("shared out", 3)], ids=str)
@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize("shape", [(3, 4, 6, 32), (2, 12, 10, 38), (1, 20, 2, 50)], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda _: cnn.ZeroPad2d((1, 2, 0, 1)),
        lambda _: cnn.ReflectionPad2d((5, 3, 1, 1)),
        lambda _: cnn.ReplicationPad2d(4),
        lambda _: cnn.Upsample(scale_factor=2),
        lambda _: cnn.PixelShuffle(2),
        lambda _: cnn.PixelUnshuffle(2),
        lambda _: cnn.ChannelShuffle(2),
        lambda _: cnn.Dropout2d(),
        cnn.PReLU,
        lambda channels: cnn.Softmax(1) if channels < 12 else cnn.PReLU(),
        lambda channels: cnn.LogSoftmax(1) if channels < 20 else cnn.PReLU(),
    ],
)
def test_layers_without_windows_need_no_transposes(kernel_set, make, shape, arrange, how):
    layer, x, dy = make_case(make(shape[1]), shape)
    assert isinstance(training_view(layer, x), Lines)
    expected = reference.passes(layer, x, dy)
    with split(*how):
        actual = passes(layer, arrange(x), arrange(dy))
    assert_all_close(actual, expected)
    assert is_channels_last(actual["dx"]) == (arrange is channels_last)


@pytest.mark.kernels
@pytest.mark.parametrize("how", [("as shipped", 1), ("shared out", 3)], ids=str)
@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize("shape", [(3, 4, 4, 4), (2, 12, 7, 9), (1, 6, 50, 51)], ids=str)
@pytest.mark.parametrize("groups", [1, 2, None])
def test_a_lone_group_norm_works_on_planes(kernel_set, groups, shape, arrange, how):
    norm = cnn.GroupNorm(groups, shape[1]) if groups else cnn.InstanceNorm2d(shape[1])
    layer, x, dy = make_case(norm, shape)
    by_planes = arrange is np.asarray or shape[1] <= 4
    assert isinstance(training_view(layer, arrange(x)), Planes) == by_planes
    with split(*how):
        actual = passes(layer, arrange(x), arrange(dy))
    assert_all_close(actual, reference.passes(layer, x, dy))
    assert is_channels_last(actual["y"]) == (arrange is channels_last)
    assert is_channels_last(actual["dx"]) == (arrange is channels_last)


@pytest.mark.parametrize("how", [("as shipped", 1), ("shared out", 3)], ids=str)
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray])
@pytest.mark.parametrize("shape", [(5, 17), (1, 3, 31), (3, 2, 7, 45), (2, 1, 3, 32)], ids=str)
def test_a_lone_layer_norm_needs_no_padding(kernel_set, shape, arrange, how):
    layer, x, dy = make_case(cnn.LayerNorm(shape[-1]), shape)
    with split(*how):
        actual = passes(layer, arrange(x), arrange(dy))
    assert_all_close(actual, reference.passes(layer, x, dy))
    assert not start_plan(layer.graph(shape[1:]), shape[0])[0].padded


@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
def test_a_lone_group_norm_gives_a_constant_input_no_spread(kernel_set, arrange):
    assert not cnn.GroupNorm(4, 16)(arrange(np.full((1, 16, 64, 64), 1000.1, np.float32))).any()


@pytest.mark.parametrize("after", [None, cnn.ReLU(), cnn.SiLU()], ids=repr)
@pytest.mark.parametrize(("batch", "channels", "groups"), [(1, 21, 3), (3, 18, 18), (8, 32, 1)])
def test_a_group_norm_sums_large_samples_in_bands(kernel_set, batch, channels, groups, after):
    norm = cnn.GroupNorm(groups, channels)
    layer, x, dy = make_case(
        cnn.Sequential(norm, after) if after else norm, (batch, channels, 53, 47)
    )
    norm.weight = norm.weight * (np.arange(channels) > 0)
    x = channels_last(x + np.linspace(0, 9, 53, dtype=np.float32)[:, None])
    with split("shared out", 3):
        actual = passes(layer, x, dy)
    assert_all_close(actual, reference.passes(layer, x, dy), 3e-5)
    with split("shared out", 1):
        assert_same_bits(passes(layer, x, dy), actual)


@pytest.mark.kernels
@pytest.mark.parametrize("how", [("as shipped", 1), ("shared out", 3)], ids=str)
@pytest.mark.parametrize("shape", [(3, 17), (1, 480), (2, 481), (3, 7, 19, 23)], ids=str)
@pytest.mark.parametrize(
    "make", [cnn.ReLU, cnn.ReLU6, cnn.LeakyReLU, cnn.Hardtanh, cnn.Hardsigmoid]
)
def test_an_activation_with_two_slopes_needs_neither_x_nor_y_later(kernel_set, make, shape, how):
    layer, x, dy = make_case(make(), shape)
    x *= 4
    expected = reference.passes(layer, x, dy)
    with split(*how):
        y = layer.forward(x)
        actual = {"y": y.copy()}
        x[...] = y[...] = np.nan
        actual["dx"] = layer.backward(dy)
    assert_all_close(actual, {key: expected[key] for key in actual})


@pytest.mark.parametrize("layer", [cnn.ChannelShuffle(2), cnn.GroupNorm(2, 6)], ids=repr)
def test_planes_that_are_longer_than_a_run(kernel_set, layer):
    layer, x, dy = make_case(copy.deepcopy(layer), (2, 6, 47, 53))
    assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy))
