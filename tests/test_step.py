import copy
import tracemalloc

import numpy as np
import pytest
import threadpoolctl
from support.checks import assert_same_bits, small_batch, small_model, split

import cnn
from cnn.lower import linear
from cnn.training.step import Stepper


def stepper_of(model, exchange=None):
    return Stepper(model, cnn.AdamW(0.01, weight_decay=0.1), cnn.CrossEntropyLoss(), None, exchange)


def changed_by(action, model):
    before = model.state_dict()
    action()
    return {key for key, value in model.state_dict().items() if (value != before[key]).any()}


def network():
    """Large enough that the real thresholds share every kind of stage out."""
    body = cnn.Sequential(cnn.Conv2d(24, 24, 3, padding=1), cnn.BatchNorm2d(24))
    return cnn.Sequential(
        *(cnn.Conv2d(3, 24, 5, padding=2), cnn.ReLU(), cnn.Residual(body), cnn.GELU()),
        *(cnn.Conv2d(24, 24, 3, 2, groups=24), cnn.Dropout2d(0.1), cnn.Conv2d(24, 40, 1)),
        *(cnn.MaxPool2d(3, 2), cnn.Flatten(), cnn.Linear(None, 70), cnn.BatchNorm1d(70)),
        *(cnn.ReLU(), cnn.Dropout(), cnn.Linear(70, 10)),
        seed=7,
    )


class Twice(cnn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(self.layer(x))


def test_the_same_seed_gives_the_same_bits_at_any_thread_count(kernel_set):
    rng = np.random.default_rng(0)
    x, y = rng.random((37, 3, 24, 24), np.float32), rng.integers(10, size=37)

    def results(threads):
        with threadpoolctl.threadpool_limits(threads, "openmp"), split(threads=threads):
            assert cnn.get_num_threads() == threads or not cnn.core.runtime.engine.openmp
            model = network()
            stepper = Stepper(model, cnn.AdamW(clip_norm=0.1), cnn.CrossEntropyLoss())
            losses = np.array([stepper(x[:size], y[:size]) for size in (37, 2, 16, 5)])
            outputs = {size: model(x[:size]) for size in (1, 3, 37)}
            dx = model.backward(model.forward(x))
        return model.state_dict() | outputs | {"losses": losses, "dx": dx}

    serial = results(1)
    assert all(np.isfinite(array).all() for array in serial.values())
    for threads in (2, 3, 7):
        assert_same_bits(results(threads), serial)


@pytest.mark.kernels
@pytest.mark.parametrize("batch", [3, 30])
@pytest.mark.parametrize("optimizer", [cnn.AdamW(0.01), cnn.SGD(0.1, 0.9), cnn.SGD(clip_norm=0.1)])
def test_updating_a_linear_layer_as_it_goes_changes_no_bit(monkeypatch, optimizer, batch):
    rng = np.random.default_rng(0)
    x, y = rng.random((batch, 2050), np.float32), rng.integers(10, size=batch)

    def trained(threshold):
        monkeypatch.setattr(linear, "UPDATE_AS_IT_GOES", threshold)
        shared = cnn.Linear(270, 270)
        model = cnn.Sequential(
            cnn.Linear(2050, 270), cnn.ReLU(), Twice(shared), cnn.Linear(270, 10), seed=0
        )
        stepper = Stepper(model, copy.deepcopy(optimizer), cnn.CrossEntropyLoss())
        with split("shared out", 3):
            losses = np.array([stepper(x, y) for _ in range(3)])
            fused = sum("dweight + " in op.label for op in stepper.session([x], y).program.ops)
        assert fused == (2 if threshold == 0 and optimizer.clip_norm is None else 0)
        return model.state_dict() | {"losses": losses}

    assert_same_bits(trained(0), trained(2**22))


def test_pixels_train_as_floats_do():
    pixels, y = (small_batch()[0] * 255).astype(np.uint8), small_batch()[1]
    first, second = small_model(), small_model()
    assert stepper_of(first)(pixels, y) == stepper_of(second)(pixels / np.float32(255), y)
    assert_same_bits(first.state_dict(), second.state_dict())


def test_frozen_layers_keep_their_weights_and_statistics_until_thawed():
    model = small_model()
    stepper, everything = stepper_of(model), set(model.state_dict())
    stepper(*small_batch())
    model[:2].frozen = True
    assert changed_by(lambda: stepper(*small_batch()), model) == {"6.weight", "6.bias"}
    model.backward(model.forward(small_batch()[0]))
    assert set(model.grads) == {"6.weight", "6.bias"}
    model.frozen = False
    assert changed_by(lambda: stepper(*small_batch()), model) == everything
    model.frozen = True
    with pytest.raises(ValueError, match="nothing to train"):
        stepper(*small_batch())


def test_clipping_may_be_switched_on_between_steps():
    model, optimizer = small_model(), cnn.SGD(lr=1)
    stepper = Stepper(model, optimizer, cnn.CrossEntropyLoss())
    stepper(*small_batch())
    before, optimizer.clip_norm = copy.deepcopy(model), 0.01
    stepper(*small_batch())
    moves = [
        getattr(model[index], name) - getattr(before[index], name)
        for index in (0, 1, 6)
        for name in ("weight", "bias")
    ]
    assert np.sqrt(sum((move**2).sum() for move in moves)) == pytest.approx(0.01, rel=1e-3)


def test_exchange_may_change_the_gradients_before_the_update():
    def double(gradients):
        for gradient in gradients:
            gradient *= 2

    first, second = small_model(), small_model()
    Stepper(first, cnn.SGD(lr=0.25), cnn.CrossEntropyLoss(), exchange=double)(*small_batch())
    Stepper(second, cnn.SGD(lr=0.5), cnn.CrossEntropyLoss())(*small_batch())
    assert_same_bits(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("samples", "labels", "message"),
    [(2, [0, 3], "label 3"), (2, [0], "2 samples need labels"), (0, [], "at least one sample")],
)
def test_a_refused_batch_changes_nothing(samples, labels, message):
    model = small_model()
    before = model.state_dict() | model.random_state()
    with pytest.raises(ValueError, match=message):
        stepper_of(model)(small_batch(samples)[0], np.array(labels, int))
    assert_same_bits(model.state_dict() | model.random_state(), before)


def test_a_step_allocates_nothing_large():
    stepper, (x, y) = stepper_of(small_model()), small_batch(256)
    stepper(x, y)
    tracemalloc.start()
    stepper(x, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4


@pytest.mark.kernels
@pytest.mark.parametrize("features", [9, 17])
def test_a_loss_after_a_lone_layer_gets_whole_vectors(kernel_set, features):
    x, labels = np.random.default_rng(0).random((6, features), np.float32), np.arange(6)
    models = (
        cnn.BatchNorm1d(features),
        cnn.Sequential(cnn.BatchNorm1d(features), cnn.Normalize(0, 1)),
    )
    steps = [Stepper(model, cnn.SGD(lr=1), cnn.CrossEntropyLoss()) for model in models]
    alone, within = ([step(x, labels) for _ in range(2)] for step in steps)
    assert alone == within
    # On one thread, a vector that runs into the next sample's row does no harm that would show.
    (meter,) = steps[0].session([x], labels).meters
    assert meter.dy.pitch % cnn.core.runtime.kernels_for().lanes == 0
