"""Ties, NaN, infinities, extreme magnitudes and empty batches, beside PyTorch in float64."""

import copy

import numpy as np
import pytest
from support import checks
from support.cases import make_case
from support.checks import assert_all_close, assert_close
from support.porting import expression

import cnn

LARGEST = float(np.finfo(np.float32).max)


def conv(**options):
    return cnn.Conv2d(5, 5, 3, padding=1, **options)


def chain(*layers):
    return cnn.Sequential(*layers)


ACTIVATIONS = [
    cnn.ReLU(),
    cnn.ReLU6(),
    cnn.LeakyReLU(),
    cnn.Sigmoid(),
    cnn.Tanh(),
    cnn.SiLU(),
    cnn.GELU(),
    cnn.GELU("tanh"),
    cnn.Hardtanh(-1, 6),
    cnn.Hardsigmoid(),
    cnn.Hardswish(),
    cnn.ELU(0.5),
    cnn.Mish(),
    cnn.Softplus(),
]
POOLS = [
    cnn.MaxPool2d(2),
    cnn.MaxPool2d(3, 1, 1),
    cnn.MaxPool2d(2, 2, 1, 2, ceil_mode=True),
    chain(cnn.ReLU(), cnn.MaxPool2d(2)),
    chain(cnn.ReLU(), cnn.MaxPool2d(3, 2, 1), cnn.MaxPool2d(2)),
    cnn.AvgPool2d(3, 2, 1),
    cnn.AdaptiveAvgPool2d(3),
    cnn.AdaptiveAvgPool2d(1),
    cnn.AdaptiveMaxPool2d((1, 2)),
]
OTHERS = [
    cnn.Softmax(1),
    cnn.LogSoftmax(1),
    chain(cnn.LeakyReLU(), cnn.Softmax(1)),  # in a model it runs on other kernels
    chain(cnn.LeakyReLU(), cnn.LogSoftmax(1)),
    cnn.Normalize(0.5, 2),
    cnn.BatchNorm2d(5),
    chain(cnn.BatchNorm2d(5)),  # in a model it runs on other kernels
    chain(cnn.BatchNorm2d(5), cnn.ReLU()),
    chain(cnn.Residual(cnn.LeakyReLU(0.5)), cnn.ReLU()),
    chain(cnn.Flatten(), cnn.Linear(None, 7)),
    chain(cnn.Flatten(), cnn.Linear(None, 7), cnn.ReLU()),
]
CONVOLUTIONS = [
    conv(),
    conv(groups=5),
    conv(stride=2),
    chain(conv(bias=False), cnn.ReLU(), cnn.MaxPool2d(2)),
    chain(conv(), cnn.BatchNorm2d(5), cnn.ReLU()),
]


def case_of(layer, shape=(3, 5, 6, 7)):
    return make_case(copy.deepcopy(layer), shape)


@pytest.fixture
def both(torch, kernel_set):
    from support import twin

    def run(layer, x, dy):
        expected = twin.passes(layer, x, dy)
        return checks.passes(layer, x, dy), expected

    return run


@pytest.mark.parametrize("layer", ACTIVATIONS, ids=repr)
def test_activations_on_every_kind_of_number(both, layer):
    sizes = [
        0,
        1e-30,
        1e-8,
        1e-3,
        0.5,
        1,
        3,
        5,
        6,
        9,
        17,
        44,
        87,
        89,
        104,
        1e4,
        1e13,
        1e20,
        LARGEST,
    ]
    x = np.array([[*sizes, np.inf, *np.negative(sizes), -np.inf, np.nan]], np.float32).T
    # PyTorch's vector and scalar loops disagree on Hardtanh's slope at NaN.
    x = x[:-1] if isinstance(layer, cnn.ReLU6 | cnn.Hardtanh) else x
    actual, expected = both(layer, x, np.ones_like(x))
    if isinstance(layer, cnn.Hardswish | cnn.ELU | cnn.Mish):  # no slope is right at NaN
        actual["dx"][~np.isfinite(x)] = expected["dx"][~np.isfinite(x)]
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], 2e-6, 3e-7, err_msg=key)
    tiny = np.abs(x) <= 1e-3
    np.testing.assert_allclose(actual["y"][tiny], expected["y"][tiny], 2e-6)


@pytest.mark.parametrize("layer", POOLS + ACTIVATIONS[:3], ids=repr)
def test_ties_and_kinks(both, layer):
    layer, x, dy = case_of(layer)
    x = np.random.default_rng(0).choice(np.float32([-1, -0.0, 0, 6]), x.shape)
    assert_all_close(*both(layer, x, dy))


@pytest.mark.parametrize("layer", POOLS, ids=repr)
def test_pooling_windows_full_of_special_values(both, layer):
    layer, x, dy = case_of(layer)
    values, shares = np.float32([-np.inf, np.nan, np.inf, 1]), [0.7, 0.1, 0.1, 0.1]
    assert_all_close(*both(layer, np.random.default_rng(0).choice(values, x.shape, p=shares), dy))


@pytest.mark.parametrize("layer", POOLS + OTHERS + CONVOLUTIONS, ids=repr)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", ["x", "dy"])
def test_one_value_that_is_not_finite(both, layer, value, where):
    case = case_of(layer)
    target = getattr(case, where)[1]
    target.flat[(target.size // 2 + 3) % target.size] = value
    actual, expected = both(*case)
    if where == "dy" and "BatchNorm" in repr(layer):
        # Whether inf - inf arises in its sums depends on how they are arranged.
        for results in (actual, expected):
            results |= {key: np.where(np.isfinite(a), a, np.nan) for key, a in results.items()}
    if "Conv2d" in repr(layer) and "MaxPool2d" in repr(layer):
        # Its gradients work on a whole window's patch at once, and may spread it that far.
        for key in ("dx", "0.weight"):
            spoilt = ~np.isfinite(actual[key])
            assert spoilt[~np.isfinite(expected[key])].all()
            assert spoilt.sum() <= 16 / 9 * np.sum(~np.isfinite(expected[key]))
            actual[key][spoilt] = expected[key][spoilt]
    assert_all_close(actual, expected, floor=10)


@pytest.mark.parametrize("layer", POOLS + OTHERS + CONVOLUTIONS, ids=repr)
@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15, 1e30])
def test_extreme_magnitudes(both, layer, scale):
    layer, x, dy = case_of(layer)
    actual, expected = both(layer, x * np.float32(scale), dy)
    if "BatchNorm" in repr(layer):
        expected.pop("0.bias", None)  # zero, but for rounding, where a batch norm follows
    for key in expected:
        assert_close(actual[key], expected[key], 3e-5, what=key)


@pytest.mark.parametrize("layer", [cnn.AvgPool2d(3), cnn.MaxPool2d(2), cnn.Softmax(1)], ids=repr)
def test_the_largest_floats_do_not_overflow_on_the_way(both, layer):
    layer, x, dy = case_of(layer)
    assert_all_close(*both(layer, np.sign(x + 3) * np.float32(0.99 * LARGEST), dy))


@pytest.mark.parametrize("mean", [1e3, 1e6, -1e7])
@pytest.mark.parametrize("layer", [cnn.BatchNorm2d(5), chain(cnn.BatchNorm2d(5))], ids=repr)
def test_batch_norm_of_values_that_barely_vary(both, layer, mean):
    layer, x, dy = case_of(layer)
    x[:, 0] = 0
    assert_all_close(*both(layer, x + np.float32(mean), dy + 1))


@pytest.mark.parametrize("layer", ACTIVATIONS[:1] + POOLS + OTHERS + CONVOLUTIONS, ids=repr)
def test_empty_batches(both, layer):
    layer, x, dy = case_of(layer)
    layer.forward(x)
    layer.backward(dy)
    before = layer.state_dict()
    assert_all_close(*both(layer, x[:0], dy[:0]))
    checks.assert_same_bits(layer.state_dict(), before)


@pytest.mark.parametrize(
    "text",
    ["x.exp()", "x.log()", "x.sqrt()", "x.rsqrt()", "x.abs()", "x**-1", "x**2.5", "x**5", "x**-2"],
)
def test_elementary_functions_on_every_kind_of_number(both, text):
    sizes = [0, 1e-7, 0.01, 0.7, 0.99999, 1, 1.00001, 2, 30, 87, 89, 1e4, 1e6, np.inf]
    x = np.array([[*sizes, *np.negative(sizes), np.nan]], np.float32).T
    actual, expected = both(expression(text), x, np.ones_like(x))
    with np.errstate(over="ignore"):
        for key in expected:
            np.testing.assert_allclose(
                actual[key], np.float32(expected[key]), 1e-5, 1e-37, err_msg=key
            )


@pytest.mark.parametrize(
    "text", ["x.amax(1)", "x.amax((2, 3))", "x.amax(2)", "x.maximum(x[:, :1])", "x.clamp(0, 6)"]
)
@pytest.mark.parametrize("special", [-np.inf, np.nan])
def test_maxima_of_ties_and_special_values(both, text, special):
    layer, x, dy = make_case(expression(text), (3, 19, 6, 7))
    x = np.random.default_rng(0).choice(
        np.float32([-1, 0, 6, special]), x.shape, p=[0.5, 0.3, 0.18, 0.02]
    )
    assert_all_close(*both(layer, x, dy))


@pytest.mark.parametrize("layer", [cnn.GroupNorm(1, 5), cnn.LayerNorm(7)], ids=repr)
@pytest.mark.parametrize("arrange", [np.asarray, checks.channels_last])
def test_a_sample_s_variance_survives_a_large_mean(both, layer, arrange):
    layer, x, dy = case_of(layer)
    assert_all_close(*both(layer, arrange(x + np.float32(1e3)), dy), 3e-4)
