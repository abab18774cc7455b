"""A planned, fused model equals its layers run one by one."""

import copy

import numpy as np
import pytest
from hypothesis import given
from support import reference
from support.cases import cases, make_case, networks
from support.checks import SPLITS, assert_all_close, assert_close, assert_same_bits, passes, split

import cnn
from cnn.training.step import Stepper

pytestmark = pytest.mark.kernels
NETWORKS = cases(networks(), largest=8000)


def infer(layer, x):
    if isinstance(layer, cnn.Residual):
        return infer(layer.body, x) + (x if layer.shortcut is None else infer(layer.shortcut, x))
    if not isinstance(layer, cnn.Sequential):
        return layer(x)
    for child in layer:
        x = infer(child, x)
    return x


def forward(layer, x):
    if isinstance(layer, cnn.Residual):
        other = x if layer.shortcut is None else forward(layer.shortcut, x)
        return forward(layer.body, x) + other
    if not isinstance(layer, cnn.Sequential):
        return layer.forward(x)
    for child in layer:
        x = forward(child, x)
    return x


def backward(layer, dy):
    if isinstance(layer, cnn.Residual):
        other = dy if layer.shortcut is None else backward(layer.shortcut, dy)
        return backward(layer.body, dy) + other
    if not isinstance(layer, cnn.Sequential):
        return layer.backward(dy)
    for child in reversed(list(layer)):
        dy = backward(child, dy)
    return dy


def assert_close_together(actual, expected):
    """Each on its own scale, but for what cancels to nothing, like a bias before batch norm."""
    rounding = 1e-6 * max(np.abs(array).max() for array in expected.values())
    assert_all_close(actual, expected, 1e-4, floor=rounding / 1e-4)


@given(case=NETWORKS, how=SPLITS)
def test_fused_equals_one_by_one(kernel_set, case, how):
    model, x, dy = case
    apart = copy.deepcopy(model)
    with split(*how):
        fused = passes(model, x, dy)
    assert_close(fused.pop("inference"), infer(apart, x), 1e-4, floor=1)
    assert_close(fused.pop("y"), forward(apart, x), 1e-4, floor=1)
    assert_close_together(fused, {"dx": backward(apart, dy)} | apart.grads)
    assert_all_close(model.state_dict(), apart.state_dict(), floor=1)


@pytest.mark.parametrize("activation", [cnn.SiLU, cnn.Hardswish, cnn.ReLU6])
def test_a_batch_norm_applies_its_activations_slope_once(kernel_set, activation):
    layers = cnn.Conv2d(3, 20, 1), cnn.BatchNorm2d(20), activation(), cnn.Conv2d(20, 5, 1)
    model, x, dy = make_case(cnn.Sequential(*layers), (3, 3, 5, 7))
    apart = copy.deepcopy(model)
    model.forward(x), forward(apart, x)
    expected = {"dx": backward(apart, dy)} | apart.grads
    assert_close_together({"dx": model.backward(dy)} | model.grads, expected)


@given(case=NETWORKS, how=SPLITS)
def test_a_compiled_step_equals_a_step_by_hand(kernel_set, case, how):
    model, x, _ = case
    by_hand, labels, before = copy.deepcopy(model), np.arange(len(x)) % 10, model.state_dict()
    with split(*how):
        stepper = Stepper(model, cnn.SGD(lr=1), cnn.CrossEntropyLoss())
        loss = stepper(x, labels)
    logits = by_hand.forward(x)
    expected, dy = cnn.CrossEntropyLoss()(logits, labels)
    by_hand.backward(dy)
    cnn.SGD(lr=1).step(by_hand)
    assert loss == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert stepper.correct == np.count_nonzero(logits.argmax(axis=1) == labels)
    assert_close_together(model.state_dict(), by_hand.state_dict())
    assert any((model.state_dict()[key] != before[key]).any() for key in before)


@given(case=NETWORKS, how=SPLITS)
def test_a_sample_does_not_depend_on_its_batch(kernel_set, case, how):
    model, x, _ = case
    with split(*how):
        together = model(x)
        x[:-1] = np.nan
        assert_close(model(x)[-1], together[-1], 0)
        assert_close(model(x[-1:])[0], together[-1], 1e-4, floor=1)


@given(case=NETWORKS, how=SPLITS)
def test_backward_may_run_twice(case, how):
    model, x, dy = case
    with split(*how):
        model.forward(x)
        first = {"dx": model.backward(dy)} | model.grads
        model.backward(np.full_like(dy, np.nan))
        model(x[:1])
        assert_same_bits({"dx": model.backward(dy)} | model.grads, first)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape", [(40, 16, 3, 5), (13, 32, 9, 9), (12, 16, 1, 1)])
def test_a_small_linear_layer_reads_the_image_as_it_lies(kernel_set, shape, frozen):
    layers = cnn.Tanh(), cnn.Flatten(), cnn.Linear(None, 3)
    model, x, dy = make_case(cnn.Sequential(*layers), shape)
    model.frozen = frozen
    assert "Flatten" not in str(cnn.profile(model, x, seconds=0))
    for _ in range(2):
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), floor=1)
        model[2].weight = model[2].weight[::-1]
