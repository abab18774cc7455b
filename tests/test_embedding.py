"""Compiles the example extension against the installed package, and runs models through it."""

import gc
import importlib.util
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import cnn

pytestmark = pytest.mark.kernels
EXAMPLE = Path(__file__).parents[1] / "examples" / "cython_caller.pyx"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caller")
    shutil.copy(EXAMPLE, folder)
    subprocess.run(
        [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", EXAMPLE.name],
        cwd=folder,
        env={**os.environ, "CFLAGS": "-O0", "LD_PRELOAD": ""},
        check=True,
    )
    spec = importlib.util.spec_from_file_location(EXAMPLE.stem, next(folder.glob("*.so")))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def network(channels=3):
    return cnn.Sequential(
        cnn.Conv2d(channels, 5, 3), cnn.BatchNorm2d(5), cnn.ReLU(), cnn.MaxPool2d(2),
        cnn.Dropout(0.5), cnn.Flatten(), cnn.Linear(None, 7),
        input_shape=(channels, 9, 12),
    )  # fmt: skip


def batch(samples, shape=(3, 9, 12), seed=0):
    return np.random.default_rng(seed).standard_normal((samples, *shape), np.float32)


def through(caller, prepared, x):
    y = caller.outputs(prepared, x.reshape(len(x), prepared.input_size))
    return y.reshape(len(x), *prepared.output_shape)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("samples", [0, 1, 7, 8, 9, 300])
def test_a_model_runs_on_any_number_of_samples(caller, kernel_set, samples):
    model, x = network(), batch(samples)
    assert_close(through(caller, cnn.prepare(model, batch_size=8), x), model(x))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (cnn.Conv2d(17, 19, 3, padding=1), (17, 5, 21)),
        (cnn.Conv2d(2, 3, 1), (2, 6, 1)),
        (cnn.Linear(37, 3), (37,)),
        (cnn.BatchNorm1d(4), (4, 19)),
        (cnn.Tanh(), (2, 3, 4, 5)),
        (cnn.Sequential(), (3, 2, 2)),
    ],
    ids=repr,
)
def test_a_lone_layer_reads_and_writes_c_order(caller, kernel_set, layer, shape):
    x = batch(5, shape)
    assert_close(through(caller, cnn.prepare(layer, shape), x), layer(x))


def test_pixels_are_scaled(caller):
    model, page = network(1), np.random.default_rng(0).integers(0, 256, (11, 30), np.uint8)
    windows = sliding_window_view(page, (9, 12)).reshape(-1, 1, 9, 12)
    scores = caller.scan(cnn.prepare(model, batch_size=4), page)
    assert_close(scores, model(windows / 255).reshape(3, 19, 7))


def test_it_keeps_the_weights_that_it_was_prepared_with(caller):
    model, x = network(), batch(4)
    first, before = cnn.prepare(model), model(x)
    cnn.Trainer(model, cnn.SGD(lr=0.5)).step(x, np.arange(4))
    second, after = cnn.prepare(model), model(x)
    del model
    gc.collect()
    assert np.abs(after - before).max() > 0.1
    assert_close(through(caller, first, x), before)
    assert_close(through(caller, second, x), after)


def test_threads_may_share_one(caller):
    prepared, batches = cnn.prepare(network()), [batch(2000, seed=seed) for seed in range(4)]
    alone = [through(caller, prepared, x) for x in batches]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: through(caller, prepared, x), batches * 5))
    np.testing.assert_array_equal(together, alone * 5)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif("CNN_SANITIZE" in os.environ, reason="ASan's own locks do not survive a fork")
def test_a_child_forked_during_a_call_can_call(caller):
    prepared, x, done = cnn.prepare(network()), batch(5000), threading.Event()
    expected = through(caller, prepared, x)

    def keep_busy():
        while not done.is_set():
            through(caller, prepared, x)

    def in_child():
        np.testing.assert_array_equal(through(caller, prepared, x), expected)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_busy)
        try:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(target=in_child)
                child.start()
                child.join(60)
                child.kill()
                assert child.exitcode == 0
        finally:
            done.set()


def test_mistakes_are_refused():
    class Double(cnn.Layer):
        def compute(self, x):
            return 2 * x

    with pytest.raises(TypeError, match="layer 1 Double is written in Python"):
        cnn.prepare(cnn.Sequential(cnn.ReLU(), Double()), (4,))
    with pytest.raises(TypeError, match=r"must be a cnn\.Layer"):
        cnn.prepare("model.safetensors")
    with pytest.raises(ValueError, match="pass input_shape"):
        cnn.prepare(cnn.ReLU())
    with pytest.raises(ValueError, match="channels"):
        cnn.prepare(network(), (2, 9, 12))
    with pytest.raises(ValueError, match="batch_size"):
        cnn.prepare(network(), batch_size=0)
