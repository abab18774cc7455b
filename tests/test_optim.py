import collections
import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference
from support.checks import (
    SPLITS,
    assert_all_close,
    assert_same_bits,
    small_batch,
    small_model,
    split,
)
from support.sizes import CHANNELS, FEW

import cnn
from cnn.training.step import Stepper

OPTIMIZERS = [
    cnn.SGD(0.1),
    cnn.SGD(0.05, momentum=0.9, weight_decay=0.01),
    cnn.SGD(0.05, momentum=0.8, dampening=0.3),
    cnn.SGD(0.05, momentum=0.9, weight_decay=0.01, nesterov=True, clip_norm=0.5),
    cnn.SGD(0.1, clip_norm=1e6),
    cnn.Adam(0.01),
    cnn.Adam(0.01, (0.5, 0.9), 1e-2, weight_decay=0.1, clip_norm=0.5),
    cnn.AdamW(0.01, (0.8, 0.95), weight_decay=0.3),
]
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)


@pytest.mark.kernels
@given(st.sampled_from(OPTIMIZERS), FEW, CHANNELS, SPLITS)
def test_updates_match_the_reference(kernel_set, optimizer, inputs, outputs, how):
    optimizer, rng = copy.deepcopy(optimizer), np.random.default_rng(0)
    model = cnn.Sequential(cnn.Conv2d(inputs, outputs, (2, 3)), cnn.Linear(outputs, 65), seed=0)
    weights, memories = reference.state_of(model), collections.defaultdict(dict)
    with split(*how):
        for step in range(1, 5):
            model.grads = {k: rng.standard_normal(w.shape, np.float32) for k, w in weights.items()}
            weights = reference.update(optimizer, weights, model.grads, memories, step)
            optimizer.step(model)
            optimizer.lr /= 2
    assert_all_close(model.state_dict(), weights)


@every_optimizer
def test_the_loss_follows_pytorch_for_30_steps(torch, optimizer):
    from support import twin

    # Smooth layers only: rounding can tip a ReLU or a maximum, and Adam would magnify that.
    body = cnn.Sequential(cnn.Conv2d(16, 16, 3, padding=1, bias=False), cnn.BatchNorm2d(16))
    front = cnn.Conv2d(1, 16, 3, padding=1), cnn.Tanh(), cnn.Residual(body), cnn.SiLU()
    back = cnn.AvgPool2d(2), cnn.Flatten(), cnn.Linear(None, 3, init="torch")
    model = cnn.Sequential(*front, *back, input_shape=(1, 8, 8), seed=0)
    optimizer, loss = copy.deepcopy(optimizer), cnn.CrossEntropyLoss([1, 2, 3], label_smoothing=0.1)
    optimizer.lr /= 10
    module, stepper = twin.module_of(model), Stepper(model, optimizer, loss)
    theirs = twin.optimizer_of(optimizer, module)
    for step in range(30):
        x, y = small_batch(8, step % 4)
        theirs.zero_grad()
        expected = twin.loss_of(loss)(module(torch.tensor(x).double()), torch.tensor(y))
        expected.backward()
        if optimizer.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(module.parameters(), optimizer.clip_norm)
        theirs.step()
        assert stepper(x, y) == pytest.approx(expected.item(), rel=1e-4)
    assert_all_close(model.state_dict(), module.state_dict(), 1e-4)


def train(model, optimizer, steps=3):
    for step in range(steps):
        x, y = small_batch(seed=step)
        model.backward(cnn.CrossEntropyLoss()(model.forward(x), y)[1])
        optimizer.step(model)
    return model.state_dict()


@every_optimizer
def test_state_dict_lets_training_continue_to_the_same_bits(optimizer):
    model, first, second = small_model(), copy.deepcopy(optimizer), copy.deepcopy(optimizer)
    train(model, first)
    resumed = copy.deepcopy(model)
    second.load_state_dict(resumed, first.state_dict(model))
    assert_same_bits(train(resumed, second), train(model, first))


def test_changes_to_grads_take_effect():
    model = small_model()
    before = train(model, cnn.SGD(lr=0))
    model.grads["0.weight"][...] = 1
    model.grads["6.bias"] = np.full(3, 2.0)
    del model.grads["6.weight"]
    cnn.SGD(lr=1).step(model)
    np.testing.assert_array_equal(model[0].weight, before["0.weight"] - 1)
    np.testing.assert_array_equal(model[6].bias, before["6.bias"] - 2)
    np.testing.assert_array_equal(model[6].weight, before["6.weight"])


def test_a_step_needs_gradients_that_fit():
    model, optimizer = small_model(), cnn.SGD(lr=1)
    with pytest.raises(RuntimeError, match="call forward and backward first"):
        optimizer.step(model)
    before = train(model, optimizer)
    model.grads["6.bias"] = np.zeros(1)
    with pytest.raises(ValueError, match=r"6\.bias has shape \(1,\) instead of \(3,\)"):
        optimizer.step(model)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("lr", -1, ValueError), ("lr", None, TypeError), ("clip_norm", -1, ValueError)],
)
def test_a_setting_is_checked_when_it_is_changed(name, value, error):
    with pytest.raises(error, match=name):
        setattr(cnn.SGD(), name, value)


def test_a_misspelt_setting_is_refused():
    with pytest.raises(AttributeError, match=r"learning_rate.* lr"):
        cnn.Adam().learning_rate = 0.1


def test_without_epsilon_the_padding_of_the_weights_does_not_leak():
    model = cnn.Sequential(cnn.Conv2d(1, 3, 3), cnn.Flatten(), cnn.Linear(None, 3), seed=0)
    state = train(model, cnn.Adam(eps=0, clip_norm=1))
    assert all(np.isfinite(array).all() for array in state.values())
