"""Layers and losses of a user's own, between compiled ones."""

import numpy as np
import pytest
from support.cases import make_case
from support.checks import assert_all_close, passes, small_batch

import cnn
from cnn.training.step import Stepper


class Dense(cnn.Layer):
    def __init__(self, inputs, outputs):
        super().__init__(weight=np.zeros((outputs, inputs)), bias=np.zeros(outputs))
        self.outputs = outputs

    def output_shape(self, shape):
        return (self.outputs,)

    def compute(self, x, weight, bias):
        return x @ weight.T + bias

    def gradient(self, x, dy, weight, bias):
        return dy @ weight, {"weight": dy.T @ x, "bias": dy.sum(axis=0)}


class Rectifier(cnn.Layer):
    def compute(self, x):
        return np.maximum(x, 0, out=x)

    def gradient(self, x, dy):
        dy[x <= 0] = 0
        return dy


class Entropy(cnn.Loss):
    takes_labels = True

    def compute(self, output, target):
        p = np.exp(output) / np.exp(output).sum(axis=1, keepdims=True)
        one_hot = np.eye(output.shape[1])[target]
        return -np.log(p[one_hot == 1]).mean(), (p - one_hot) / len(p)


def twins():
    def network(rectifier, dense):
        front = cnn.Conv2d(1, 5, 3), cnn.Residual(rectifier()), cnn.MaxPool2d(2), cnn.Flatten()
        layers = *front, dense(45, 7), rectifier(), cnn.Linear(7, 3)
        return cnn.Sequential(*layers, input_shape=(1, 8, 8), seed=0)

    compiled, own = network(cnn.ReLU, cnn.Linear), network(Rectifier, Dense)
    own.load_state_dict(compiled.state_dict())
    return own, compiled


def test_own_layers_give_what_the_compiled_ones_give():
    own, compiled = twins()
    _, x, dy = make_case(twins()[1], (300, 1, 8, 8))
    assert_all_close(passes(own, x, dy), passes(compiled, x, dy))


@pytest.mark.parametrize("frozen", [False, True])
def test_own_layers_and_an_own_loss_train(frozen):
    own, compiled = twins()
    own[4].frozen = compiled[4].frozen = frozen
    ours = Stepper(own, cnn.SGD(0.05, 0.9), Entropy())
    theirs = Stepper(compiled, cnn.SGD(0.05, 0.9), cnn.CrossEntropyLoss())
    for seed in range(5):
        assert ours(*small_batch(9, seed)) == pytest.approx(theirs(*small_batch(9, seed)), 1e-4)
        assert ours.correct == theirs.correct
    assert_all_close(own.state_dict(), compiled.state_dict(), 1e-4)


def test_config_is_the_arguments_that_were_given():
    class Open(cnn.Layer):
        def __init__(self, size, **options):
            super().__init__()

    assert Dense(4, outputs=2).config() == {"inputs": 4, "outputs": 2}
    assert repr(Rectifier()) == "Rectifier()"
    assert Open(3, fast=True).config() == {"size": 3, "fast": True}


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("compute", None, "compute's result .* is None"),
        ("compute", np.ones(2), r"has shape \(2,\), but must have shape \(3, 2\)"),
        ("gradient", np.ones((3, 1)), r"dx from Wrong.gradient has shape \(3, 1\)"),
        ("gradient", np.ones((3, 4)), "must return .*'weight'"),
        ("gradient", (np.ones((3, 4)), {"weight": np.ones((4, 2))}), "the gradient of weight"),
    ],
)
def test_a_wrong_result_is_named_and_never_broadcast(method, result, message):
    layer = type("Wrong", (Dense,), {method: lambda *_, **__: result})(4, 2)
    with pytest.raises(ValueError, match=message):
        passes(layer, np.ones((3, 4)), np.ones((3, 2)))


@pytest.mark.parametrize("size", [0, -1])
def test_an_output_shape_with_nothing_in_it_is_refused(size):
    layer = Dense(4, 2)
    layer.outputs = size
    with pytest.raises(ValueError, match=rf"layer 0: .*\({size},\)"):
        cnn.Sequential(layer, cnn.Softmax())(np.ones((3, 4)))


def test_an_exception_passes_through_and_the_model_still_works():
    class Fussy(Rectifier):
        def compute(self, x):
            if x.max() > 100:
                raise OverflowError("too large")
            return x

    model, x = cnn.Sequential(cnn.ReLU(), Fussy(), cnn.ReLU()), np.ones((2, 3), np.float32)
    for call in (model, model, model.forward):
        with pytest.raises(OverflowError, match="too large"):
            call(1000 * x)
        np.testing.assert_array_equal(call(x), x)


@pytest.mark.parametrize(
    ("base", "method"),
    [
        (cnn.Layer, "forward"),
        (cnn.Module, "backward"),
        (cnn.Sequential, "compute"),
        (cnn.ReLU, "gradient"),
        (cnn.MSELoss, "compute"),
    ],
)
def test_a_method_that_training_would_bypass_is_refused(base, method):
    with pytest.raises(TypeError, match="would never call"):
        type("Mine", (base,), {method: lambda *_: None})
