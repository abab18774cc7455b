"""Small data, models and commands for the training tests."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import cnn
from cnn.app import cli

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(cnn.__file__).parents[1])}


@functools.cache
def _mnist():
    return cnn.load_dataset("mnist").train


def digits(count, start=0):
    """Real MNIST images and labels."""
    return _mnist().images[start : start + count], _mnist().labels[start : start + count]


def save_digits(path, count=300, test=100, start=0):
    """Writes an .npz file as Keras ships it."""
    (x, y), arrays = digits(count, start), {}
    if test:
        x_test, y_test = digits(test, 50_000)
        arrays = {"x_test": x_test[:, 0], "y_test": y_test}
    np.savez(path, x_train=x[:, 0], y_train=y, **arrays)
    return str(path)


def small_model(*middle, outputs=10, seed=0):
    return cnn.Sequential(
        cnn.Conv2d(1, 4, 5, stride=2), *middle, cnn.ReLU(), cnn.Flatten(),
        cnn.Linear(None, outputs), input_shape=(1, 28, 28), seed=seed,
    )  # fmt: skip


def stateful_trainer(seed=0):
    """Has every kind of state that resuming must restore."""
    model = small_model(cnn.BatchNorm2d(4), cnn.Dropout(0.2), seed=seed)
    return cnn.Trainer(model, cnn.AdamW(lr=0.01))


def assert_same_weights(first, second):
    np.testing.assert_equal(first.state_dict(), second.state_dict())


def command(*arguments):
    """Runs a command in this process."""
    cli.main([str(argument) for argument in arguments])


def refusal(*arguments):
    """The one line with which a command fails."""
    with pytest.raises(SystemExit) as failure:
        command(*arguments)
    message = failure.value.code
    assert message.startswith("error: ") and "\n" not in message
    return message


def start(*arguments, launcher=(), **options):
    """Starts Python in another process."""
    return subprocess.Popen(
        [*launcher, sys.executable, *map(str, arguments)],
        env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options,
    )  # fmt: skip


def finish(process):
    """The output of a process that must succeed."""
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out, err


def wait_for_line(process, beginning):
    for line in process.stderr:
        if line.startswith(beginning):
            return
    pytest.fail(f"the process ended without printing {beginning!r}")


def snapshot(folder):
    """Changes if any file is added, removed or rewritten."""
    time.sleep(0.01)
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def discs(count, side=16):
    """Noisy grey images of a bright disc each, and their masks of 0 and 1."""
    rng = np.random.default_rng(0)
    centres, (rows, columns) = rng.uniform(4, side - 4, (2, count, 1, 1)), np.indices((side, side))
    masks = (np.hypot(rows - centres[0], columns - centres[1]) < 4).astype(np.uint8)
    return (40 + 150 * masks + rng.integers(0, 40, masks.shape, np.uint8))[:, None], masks


def pixel_model(outputs):
    return cnn.Sequential(
        cnn.Conv2d(1, 8, 3, padding=1), cnn.Tanh(), cnn.Conv2d(8, outputs, 1), seed=0
    )


def fitted(model, *data, loss=None, lr=0.05, **options):
    """The trainer, after a short and quiet `fit`."""
    trainer = cnn.Trainer(model, cnn.Adam(lr=lr), loss)
    trainer.fit(*data, **{"epochs": 10, "batch_size": 16, "progress": False} | options)
    return trainer
