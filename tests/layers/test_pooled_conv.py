"""A convolution fused with the 2×2 max-pool after it, by each method that can do the work."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference
from support.cases import cases, make_case
from support.checks import SPLITS, assert_all_close, assert_same_bits, passes, split
from support.sizes import FEW, two

import cnn
from cnn.lower.conv.methods import forcing

EXACT = ["direct", "strips", "samples", "argmax"]
METHODS = [*EXACT, "argmax, grey", "samples, Winograd", "Winograd 6×6", "Winograd 4×4"]
every_method = pytest.mark.parametrize("method", METHODS)


@st.composite
def pooled(draw):
    inputs = draw(st.sampled_from([1, 1, 3, 6, 8, 9, 16, 33]))
    outputs = draw(FEW | st.sampled_from([4, 8, 40]))
    kernel = draw(st.sampled_from([3, 5, 3, 5, two(draw, 1, 5)]))
    stride = draw(st.sampled_from([1, 1, 1, 2]))
    padding = draw(st.sampled_from([two(draw, 0, 5), "same", 0]))
    conv = cnn.Conv2d(inputs, outputs, kernel, stride, padding, bias=draw(st.booleans()))
    layers = conv, *[cnn.ReLU()] * draw(st.integers(0, 1)), cnn.MaxPool2d(2)
    return cnn.Sequential(*layers), (inputs, *two(draw, 2, 31))


def without_close_calls(model, x, dy):
    """dy, but zero where rounding could pick another winner or the other side of ReLU's kink."""
    y, _ = reference.run(model[0], x)
    height, width = 2 * dy.shape[2], 2 * dy.shape[3]
    windows = [y[..., i:height:2, j:width:2] for i in (0, 1) for j in (0, 1)]
    *_, second, first = np.sort(windows, axis=0)
    return dy * (np.minimum(first - second, np.abs(first)) > 1e-3)


@pytest.mark.kernels
@every_method
@given(case=cases(pooled()), how=SPLITS)
def test_it_matches_the_reference_in_the_same_bits_on_any_threads(kernel_set, method, case, how):
    model, x, dy = case
    dy = without_close_calls(model, x, dy)
    with forcing(method):
        with split(how[0], 1):
            serial = passes(copy.deepcopy(model), x, dy)
        with split(*how):
            actual = passes(model, x, dy)
    assert_all_close(actual, reference.passes(model, x, dy), 3e-5, floor=1)
    assert_same_bits(actual, serial)


@pytest.mark.kernels
@pytest.mark.parametrize("width", [2, 6, 9, 28, 300])
@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize(
    ("method", "inputs"), [("argmax, grey", 1), ("argmax", 4), ("argmax", 6), ("patches", 8)]
)
def test_half_a_vector_of_channels_goes_two_at_a_time(kernel_set, method, inputs, kernel, width):
    """Two windows for a grey image, whose row may leave one over, and else two pixels of x."""
    layers = cnn.Conv2d(inputs, 6, kernel, padding="same"), cnn.MaxPool2d(2)
    model, x, dy = make_case(cnn.Sequential(*layers), (3, inputs, 7, width))
    dy = without_close_calls(model, x, dy)
    with forcing(method), split("shared out", 3):
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), 3e-5, floor=1)


def digits_layer(inputs=8, side=14):
    layers = cnn.Conv2d(inputs, 4, 3, padding=1), cnn.ReLU(), cnn.MaxPool2d(2)
    return make_case(cnn.Sequential(*layers), (3, inputs, side, side))


def test_each_method_is_what_runs(kernel_set):
    def operations(method, inputs=16):
        model, x, _ = digits_layer(inputs)
        model = cnn.Sequential(*[cnn.BatchNorm2d(inputs)] * (inputs > 1), model, cnn.Flatten())
        with forcing(method):
            rows = cnn.profile(model, x, np.arange(3), seconds=0).rows
        return {row.operation.partition("Conv2d ")[2] for row in rows} - {"", "pack", "dbias"}

    assert operations("direct") == {
        "and pool (direct)",
        "unpool",
        "dweight (direct)",
        "dx (direct)",
    }
    assert operations("argmax") == {"and pool (direct)", "dweight (argmax)", "dx (argmax)"}
    assert {"and pool (Winograd 6×6)", "dweight (Winograd 6×6)"} < operations("Winograd 6×6")
    if kernel_set != "baseline":  # whose half vector is too short
        assert "dweight (argmax, grey)" in operations("argmax, grey", 1)


@pytest.mark.kernels
@every_method
def test_gradients_match_finite_differences(method):
    model, x, _ = digits_layer(side=6)
    with forcing(method):
        assert {"x", "0.weight", "0.bias"} <= set(cnn.check_gradients(model, x, tolerance=1e-6))


@pytest.mark.parametrize("method", EXACT)
def test_of_equal_values_the_first_wins(kernel_set, method):
    model, x, dy = digits_layer(2)
    model.load_state_dict({key: np.sign(value) for key, value in model.state_dict().items()})
    x = (x > 2).astype(np.float32)
    with forcing(method):
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy))


@every_method
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", ["x", "dy", "weight"])
def test_what_is_not_finite_in_pytorch_is_not_here(torch, kernel_set, method, value, where):
    from support import twin

    model, x, dy = digits_layer(1 if "grey" in method else 16)
    model, state = cnn.Sequential(model[0], model[2]), model.state_dict()
    {"x": x, "dy": dy, "weight": state["0.weight"]}[where][1, -1, 1, 2] = value
    model[0].weight = state["0.weight"]
    expected = twin.passes(model, x, dy)
    with forcing(method):
        actual = passes(model, x, dy)
    for key in expected:
        assert not np.isfinite(actual[key][~np.isfinite(expected[key])]).any(), key
    if where != "weight":
        assert all(np.isfinite(actual[key][::2]).all() for key in ("inference", "y", "dx"))
