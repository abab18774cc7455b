from dataclasses import replace

import numpy as np
import pytest
from support.checks import assert_same_bits, small_batch, small_model

import cnn
from cnn.lower.conv.passes import Axis

X = np.random.default_rng(0).standard_normal((3, 4))


class Mix(cnn.Layer):
    """`spoil` maps a name to a change of that gradient."""

    def __init__(self, **spoil):
        super().__init__(matrix=np.arange(16).reshape(4, 4) / 8, offset=0.5)
        self.spoil = spoil

    def compute(self, x, matrix, offset):
        return x @ matrix + offset

    def gradient(self, x, dy, matrix, offset):
        right = {"x": dy @ matrix.T, "matrix": x.T @ dy, "offset": dy.sum()}
        given = right | {name: change(right[name]) for name, change in self.spoil.items()}
        return given.pop("x"), given


def test_a_right_layer_passes_far_below_float32_precision():
    errors = cnn.check_gradients(Mix(), X)
    assert list(errors) == ["x", "matrix", "offset"]
    assert max(errors.values()) < 1e-8


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", np.negative),
        ("offset", np.negative),
        ("matrix", np.transpose),
        ("matrix", np.zeros_like),
        ("matrix", lambda gradient: gradient * 1.001),
        ("x", lambda gradient: gradient * np.nan),
    ],
)
def test_the_wrong_gradient_and_no_other_is_named(name, change):
    with pytest.raises(cnn.GradientError, match=rf"gradient for {name} \(by [^)]*\), relative"):
        cnn.check_gradients(Mix(**{name: change}), X)


def test_inside_a_model_the_parameter_is_named_by_its_key():
    model = cnn.Sequential(cnn.Linear(4, 4), cnn.Residual(Mix(matrix=np.transpose)), cnn.Tanh())
    with pytest.raises(cnn.GradientError, match=r"for 1\.body\.matrix \("):
        cnn.check_gradients(model, X)


def test_a_compiled_layer_with_its_taps_the_wrong_way_round_is_caught(monkeypatch):
    right = Axis.backward
    monkeypatch.setattr(
        Axis, "backward", lambda axis: (replace(w, taps=w.taps[::-1]) for w in right(axis))
    )
    with pytest.raises(cnn.GradientError, match=r"Conv2d has a wrong gradient for x \("):
        cnn.check_gradients(cnn.Conv2d(1, 2, 3), small_batch()[0])


def test_one_wrong_entry_among_thousands_is_caught():
    class Careless(cnn.Layer):
        def compute(self, x):
            return x

        def gradient(self, x, dy):
            dy[:, -1, -1] = 0
            return dy

    with pytest.raises(cnn.GradientError, match="for x"):
        cnn.check_gradients(Careless(), np.ones((2, 50, 50)))


@pytest.mark.parametrize("layer", [cnn.ReLU(), cnn.MaxPool2d(2), small_model()], ids=repr)
def test_kinks_and_ties_raise_no_false_alarm(layer):
    pixels = (small_batch()[0] > 0.8).astype(np.uint8) * 255
    assert max(cnn.check_gradients(layer, pixels).values()) < 1e-4


def test_the_layer_is_left_as_it_was():
    model = small_model()
    before = model.state_dict() | model.random_state()
    model[0].frozen = True
    errors = cnn.check_gradients(model, small_batch()[0])
    assert list(errors) == ["x", "1.weight", "1.bias", "6.weight", "6.bias"]
    assert_same_bits(model.state_dict() | model.random_state(), before)
    assert model.grads == {}


@pytest.mark.parametrize("option", [{"tolerance": 0}, {"tolerance": np.nan}, {"entries": -1}])
def test_a_senseless_option_is_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        cnn.check_gradients(Mix(), X, **option)


@pytest.mark.parametrize("x", [X[:0], X * np.inf])
def test_input_that_proves_nothing_is_refused(x):
    with pytest.raises(ValueError, match="at least one sample, and finite"):
        cnn.check_gradients(Mix(), x)
