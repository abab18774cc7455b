"""Conditions under which a fault in a kernel shows, for the whole suite."""

import os

# The tests ask for more threads than there are cores, and spinning ones would starve the rest.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from cnn.core import runtime
from cnn.plan import memory

COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, **COMMON)
settings.register_profile("long", max_examples=1000, derandomize=False, print_blob=True, **COMMON)
settings.load_profile("quick")

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels: also runs on the sanitised build")
    # This is how an exception in a noexcept function, such as a failed bounds check, shows.
    config.addinivalue_line("filterwarnings", "error::pytest.PytestUnraisableExceptionWarning")


def poisoned_arena(size, new_arena=memory.new_arena):
    """All NaN, so that a result that reads padding, or memory never written, is NaN too."""
    arena = new_arena(size)
    arena.fill(0xFF)
    return arena


def place_apart(needs, copies):
    """An allocation for each tensor, so that AddressSanitizer sees where each one ends."""
    for need in needs:
        room = np.full(need.size * copies, 0xFF, np.uint8)
        need.tensor.bind(room, need.count, need.size if need.local else 0)
    return sum(need.size for need in needs) * copies


@pytest.fixture(autouse=True, scope="session")
def hostile_memory():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "new_arena", poisoned_arena)
        if os.environ.get("CNN_SANITIZE") == "1":
            patch.setattr(memory, "place", place_apart)
        yield


@pytest.fixture(params=runtime.supported_kernel_sets())
def kernel_set(request, monkeypatch):
    """Runs the test on each kernel set's own code, however narrow the network."""
    before, kernels = runtime.kernel_set, runtime.load_kernels(request.param)
    monkeypatch.setattr(runtime, "kernels_for", lambda *_, **__: kernels)
    runtime.use_kernel_set(request.param)
    yield request.param
    runtime.use_kernel_set(before)


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")
