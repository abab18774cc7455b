"""Comparisons, and the ways that a plan can be cut up."""

import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import cnn
from cnn.core import runtime
from cnn.lower.conv.methods import METHODS
from cnn.plan import builder, schedule

ROOT = Path(__file__).parents[2]

# Small tensors would never be shared out or sliced under the real thresholds.
SCHEDULES = {
    "shared out": {"PIECE_CYCLES": 1},
    "as shipped": {},
    "thin slices": {"PIECE_CYCLES": 10**12, "SLICE_REALS": 1},
    "shared out in slices": {"PIECE_CYCLES": 1, "SLICE_CYCLES": 1},
    "long chains": {"PIECE_CYCLES": 1, "SLICE_REALS": 1, "ENOUGH_GROUPS": 2},
}
SPLITS = st.tuples(st.sampled_from(list(SCHEDULES)), st.sampled_from([3, 1, 2, 7]))


@contextlib.contextmanager
def split(name="as shipped", threads=1):
    before = cnn.core.runtime.max_threads
    with pytest.MonkeyPatch.context() as patch:
        for constant, value in SCHEDULES[name].items():
            patch.setattr(schedule, constant, value)
        if name != "as shipped":
            patch.setattr(builder, "REMAKE_FROM_VALUES", 0)
            patch.setattr(builder, "REMAKE_FROM_SAMPLES", 0)
        cnn.set_num_threads(threads)
        try:
            yield
        finally:
            cnn.set_num_threads(before)


def skip_if_missing(method):
    if METHODS[method].bfloat16 and runtime.kernels_for().bfloat16_support() == "missing":
        pytest.skip("this CPU has AVX-512 without bfloat16")


def assert_close(actual, expected, tolerance=1e-5, floor=0.0, what=""):
    """Equal where not finite; elsewhere within `tolerance` of the largest value, or of `floor`."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=floor)
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=what, strict=True)


def assert_all_close(actual, expected, tolerance=1e-5, floor=0.0):
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_close(actual[key], expected[key], tolerance, floor, key)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert [key for key in expected if actual[key].tobytes() != expected[key].tobytes()] == []


def channels_last(x):
    """The same values, with the channels side by side in memory."""
    return np.moveaxis(np.moveaxis(x, 1 % x.ndim, -1).copy(), -1, 1 % x.ndim)


def as_tuple(x):
    return x if isinstance(x, tuple) else (x,)


def named(**results):
    """With the arrays of a tuple apart: y becomes y0, y1 and so on."""
    return {
        f"{name}{index}" if isinstance(result, tuple) else name: array
        for name, result in results.items()
        for index, array in enumerate(as_tuple(result))
    }


def passes(layer, x, dy):
    """Everything that a layer computes, by name. Several inputs or outputs are tuples."""
    x = as_tuple(x)
    return named(inference=layer(*x), y=layer.forward(*x), dx=layer.backward(dy)) | layer.grads


def small_model(seed=0):
    return cnn.Sequential(
        cnn.Conv2d(1, 5, 3, padding=1),
        cnn.BatchNorm2d(5),
        cnn.ReLU(),
        cnn.MaxPool2d(2),
        cnn.Flatten(),
        cnn.Dropout(0.2),
        cnn.Linear(None, 3),
        input_shape=(1, 8, 8),
        seed=seed,
    )


def small_batch(samples=6, seed=0):
    rng = np.random.default_rng(seed)
    return rng.random((samples, 1, 8, 8), np.float32), rng.integers(3, size=samples)


def run_python(code, *arguments, env=None):
    """The output of `code` in a new interpreter. The time limit only catches a hang."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        cwd=ROOT,
        env=env,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
