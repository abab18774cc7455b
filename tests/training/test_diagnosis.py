"""Each problem is provoked by a real run."""

import numpy as np
import pytest
from support.training import digits, fitted, small_model

import cnn


def problems(model, optimizer, images, labels, **options):
    options = {"epochs": 4, "batch_size": 32, "validation": 0.2, "progress": False} | options
    return cnn.Trainer(model, optimizer).fit(images, labels, **options).problems


def mlp(width):
    return cnn.Sequential(
        cnn.Flatten(), cnn.Linear(784, width), cnn.ReLU(), cnn.Linear(width, 10), seed=0
    )


def test_dead_relus_leave_the_loss_at_ln_classes(capsys):
    (problem,) = problems(small_model(), cnn.Adam(lr=1.0), *digits(1500), progress=True)
    assert "stuck at 2." in problem and "ln 10 = 2.30" in problem and "rate of 0.1," in problem
    assert f"warning: {problem}" in capsys.readouterr().err


def test_a_softmax_before_cross_entropy():
    model = cnn.Sequential(mlp(16), cnn.Softmax(1))
    (problem,) = problems(model, cnn.SGD(lr=0.1), *digits(200), epochs=1)
    assert "applies it again" in problem


def test_a_rising_loss():
    schedule = cnn.Step(step_size=3, gamma=300)
    model = cnn.Sequential(cnn.Flatten(), cnn.Linear(784, 10), seed=0)
    (problem,) = problems(model, cnn.SGD(lr=0.1), *digits(1500), schedule=schedule)
    assert "The loss rose" in problem and "Lower the learning rate" in problem


def test_a_spike_that_the_model_never_recovers_from():
    """One step is huge and the rest tiny. Many large ones would end differently on each CPU."""
    model = cnn.Sequential(cnn.Flatten(), cnn.Linear(784, 10), seed=0)
    options = {"epochs": 40, "batch_size": 1200, "schedule": cnn.Step(step_size=1, gamma=1e-4)}
    (problem,) = problems(model, cnn.SGD(lr=15), *digits(1500), **options)
    assert "never recovered" in problem and "Lower the learning rate to 1.5" in problem


def test_a_tiny_rate_is_told_to_rise():
    (problem,) = problems(small_model(), cnn.SGD(lr=1e-8), *digits(1000))
    assert "stuck at" in problem and "learning rate of 1e-06" in problem


def test_a_swinging_loss():
    model = cnn.Sequential(cnn.Flatten(), cnn.Linear(784, 10), seed=0)
    (problem,) = problems(model, cnn.SGD(lr=20), *digits(1500), epochs=24, batch_size=1200)
    assert "The loss swings" in problem and "Lower the learning rate to 2" in problem


def test_overfitting():
    (problem,) = problems(mlp(64), cnn.Adam(lr=0.01), *digits(500), epochs=10, validation=0.6)
    assert "overfits" in problem and "augmentation" in problem


def test_underfitting():
    narrow = cnn.Sequential(cnn.Flatten(), cnn.Linear(784, 1), cnn.Linear(1, 10), seed=0)
    (problem,) = problems(narrow, cnn.Adam(lr=0.02), *digits(2000), epochs=8)
    assert "both stuck low" in problem and "larger" in problem


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("schedule", [cnn.Constant(), cnn.OneCycle()])
def test_a_healthy_run_is_silent(seed, schedule):
    optimizer = cnn.SGD(lr=0.02, momentum=0.9)
    assert not problems(
        small_model(seed=seed), optimizer, *digits(3000), epochs=2, schedule=schedule
    )


def test_a_rare_class_that_is_learnt_is_not_called_stuck():
    images, labels = digits(3000)
    keep = (labels == 1) | ((labels == 0) & (np.arange(3000) < 150))
    loss = cnn.CrossEntropyLoss(label_smoothing=0.1)
    trainer = cnn.Trainer(small_model(outputs=2), cnn.Adam(lr=0.003), loss)
    assert not trainer.fit(images[keep], labels[keep], epochs=6, progress=False).problems


def test_a_missing_log_softmax_is_named():
    trainer = fitted(small_model(), *digits(200), loss=cnn.NLLLoss(), epochs=2)
    assert "End the model with LogSoftmax" in trainer.history.problems[0]
