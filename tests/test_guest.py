"""The library does no harm to the program around it. Time limits here only catch hangs."""

import copy
import ctypes
import ctypes.util
import itertools
import os
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checks import (
    ROOT,
    SCHEDULES,
    assert_close,
    assert_same_bits,
    run_python,
    small_batch,
    small_model,
    split,
)

import cnn
from cnn.plan.schedule import Stage
from cnn.training.step import Stepper

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
X, Y = small_batch()


@pytest.fixture
def switch_interval():
    before = sys.getswitchinterval()
    yield sys.setswitchinterval
    sys.setswitchinterval(before)


@pytest.mark.parametrize("training", [False, True])
def test_the_gil_is_released_while_computing(switch_interval, training):
    model = cnn.Sequential(cnn.Conv2d(8, 8, 5), cnn.Flatten(), cnn.Linear(None, 3))
    x, stepper = np.ones((6, 8, 64, 64), np.float32), Stepper(model, cnn.SGD(0), cnn.MSELoss())
    target = model(x)
    call = (lambda: stepper(x, target)) if training else (lambda: model(x))
    call()
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    switch_interval(1000)  # from here on, the other thread runs only if this one lets go
    other.start()
    go.set()
    assert any(call() is None or ran for _ in range(2000))
    other.join()


@pytest.mark.parametrize("threads", [1, 2])
def test_many_threads_may_run_one_model_from_its_first_use(switch_interval, threads):
    layers = cnn.Conv2d(None, 9, 3), cnn.BatchNorm2d(None), cnn.Flatten(), cnn.Linear(None, 3)
    model, batches = cnn.Sequential(*layers), [small_batch(1 + i % 23, i)[0] for i in range(400)]
    switch_interval(1e-6)
    with split("shared out", threads):
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(model, batches))
        assert_same_bits(dict(enumerate(results)), dict(enumerate(map(model, batches))))


FORK = """
    import ctypes, multiprocessing, sys
    import numpy as np

    def work(_):
        import cnn
        cnn.set_num_threads(2)
        model = cnn.Sequential(cnn.Conv2d(8, 8, 3), seed=0)
        return model.backward(model.forward(np.ones((16, 8, 32, 32)))).tobytes()

    if sys.argv[1] == "cnn":
        work(0)
    else:  # another library starts OpenMP's threads, and the child is the first to import cnn
        nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(nothing, None, 2, 0)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map_async(work, range(2)).get(120) == [work(0)] * 2)
"""


@linux
@pytest.mark.parametrize("parent", ["cnn", "another library"])
def test_a_forked_child_never_hangs(parent):
    assert run_python(FORK, parent, env=os.environ | {"OMP_NUM_THREADS": "2"}) == "True"


@linux
def test_a_fork_while_another_thread_is_planning_does_not_hang():
    code = """
        import multiprocessing, threading, numpy as np, cnn
        planning = threading.Thread(target=cnn.core.runtime.lock.acquire)
        planning.start()
        planning.join()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(cnn.ReLU(), [-np.ones((1, 1))]).get(120))
    """
    assert run_python(code) == "[[0.]]"


def test_denormals_count_as_zero_on_every_thread():
    """Arithmetic on them is what slows a long run, as momentum and Adam's means decay."""
    x = np.full((64, 256), 1e-37, np.float32)
    with split("shared out", 3):
        assert not cnn.Normalize(0, 1000)(x).any()
        assert not cnn.Normalize(0, 1e-10)(x / 1000).any()


@linux
def test_the_floating_point_mode_of_the_host_is_kept_and_does_not_matter():
    libm, towards_zero = ctypes.CDLL(ctypes.util.find_library("m")), 0xC00
    towards_zero <<= 12 * (os.uname().machine == "aarch64")
    seen = []

    def mode():
        return libm.fegetround(), bool(np.float32(1e-37) / np.float32(1000))

    class Witness(cnn.Layer):
        def compute(self, x):
            seen.append(mode())
            return x

    model = cnn.Sequential(small_model(), Witness(), cnn.Softmax())
    with split("shared out", 3):
        expected = model(X)
        assert mode() == (0, True)
        assert libm.fesetround(towards_zero) == 0
        try:
            actual = model(X)
            Stepper(small_model(), cnn.Adam(), cnn.CrossEntropyLoss())(X, Y)
            seen.append(mode())
        finally:
            libm.fesetround(0)
    assert seen == [(0, True), (towards_zero, True), (towards_zero, True)]
    np.testing.assert_array_equal(actual, expected)


COPIES = {"pickle": lambda value: pickle.loads(pickle.dumps(value)), "deepcopy": copy.deepcopy}
every_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


@every_copy
def test_a_copied_trainer_continues_to_the_same_bits_on_its_own(duplicate):
    trainer = cnn.Trainer(small_model(), cnn.Adam(0.01))
    trainer.step(X, Y)
    trainer.model(X)
    twin, before = duplicate(trainer), trainer.model.state_dict()
    losses = [twin.step(X, Y) for _ in range(3)]
    assert_same_bits(trainer.model.state_dict(), before)
    assert [trainer.step(X, Y) for _ in range(3)] == losses
    assert_same_bits(twin.model.state_dict(), trainer.model.state_dict())


@every_copy
def test_a_copy_keeps_gradients_freezing_and_a_used_loss(duplicate):
    model, loss = small_model(), cnn.CrossEntropyLoss([1, 2, 3])
    model[0].frozen = True
    model.backward(loss(model.forward(X), Y)[1])
    twin, same_loss = duplicate((model, loss))
    assert twin[0].frozen
    assert_same_bits(twin.grads, model.grads)
    assert same_loss(twin(X), Y)[0] == loss(model(X), Y)[0]


@every_copy
def test_a_copy_made_before_first_use_has_the_same_weights_and_masks(duplicate):
    model = cnn.Sequential(cnn.Flatten(), cnn.Linear(None, 30), cnn.Dropout())
    np.testing.assert_array_equal(duplicate(model).forward(X), model.forward(X))


def test_a_pickle_loads_under_another_kernel_set(tmp_path):
    trainer = cnn.Trainer(small_model(), cnn.Adam(0.01))
    trainer.step(X, Y)
    (tmp_path / "pickle").write_bytes(pickle.dumps((trainer, X, Y)))
    code = """
        import pickle, sys, cnn
        trainer, x, y = pickle.load(open(sys.argv[1], "rb"))
        assert cnn.core.runtime.kernel_set == "baseline"
        print(trainer.step(x, y), trainer.step(x, y))
    """
    losses = run_python(code, tmp_path / "pickle", env=os.environ | {"CNN_ISA": "baseline"})
    assert_close(np.array(losses.split(), float), [trainer.step(X, Y), trainer.step(X, Y)], 1e-3)


def by_hand(model):
    model.backward(model.forward(X))
    cnn.SGD(0.1).step(model)


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(small_model(1).state_dict()),
    "a layer's load": lambda model: model[0].load_state_dict(small_model(1)[0].state_dict()),
    "a slice's load": lambda model: model[:2].load_state_dict(small_model(1)[:2].state_dict()),
    "weight =": lambda model: setattr(model[0], "weight", -model[0].weight),
    "bias =": lambda model: setattr(model[0], "bias", model[0].bias + 1),
    "running_var =": lambda model: setattr(model[1], "running_var", np.full(5, 9)),
    "forward": lambda model: model.forward(X),
    "a layer's forward": lambda model: model[1].forward(model[0](X)),
    "optimizer.step": lambda model: by_hand(model[:1]),
    "Trainer.step": lambda model: cnn.Trainer(model, cnn.SGD(0.1)).step(X, Y),
    "fit": lambda model: cnn.Trainer(model, cnn.SGD(0.1)).fit(*small_batch(40), epochs=1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_weights_are_never_served_from_a_stale_copy(change):
    def outputs(model):
        return {"all": model(X), "one": model(X[:1]), "float64": model(X.astype(float))}

    model = small_model()
    front = model[:2]
    model[0].forward(X)
    before = outputs(model), front(X), outputs(model)
    change(model)
    fresh = small_model(2)
    fresh.load_state_dict(model.state_dict())
    assert (fresh(X) != before[0]["all"]).any()
    assert_same_bits(outputs(model), outputs(fresh))
    np.testing.assert_array_equal(front(X), fresh[:2](X))
    np.testing.assert_array_equal(model[0].forward(X), fresh[0].forward(X))


@pytest.fixture
def memory():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_a_million_images_take_bounded_memory(memory, dtype):
    model, images = small_model(), np.broadcast_to(np.ones((1, 8, 8), dtype), (10**6, 1, 8, 8))
    y = model(images)
    assert memory()[1] < y.nbytes + (4 << 20)
    assert_close(y[[0, -1]], model(images[:2]))


def test_ten_thousand_calls_at_varying_batch_sizes_leave_memory_flat(memory):
    model, (x, y), rng = small_model(), small_batch(1000), np.random.default_rng(0)
    stepper, used = Stepper(model, cnn.SGD(), cnn.CrossEntropyLoss()), []
    for largest in range(300, 200, -10):
        for size in np.exp(rng.uniform(0, np.log(1000), 1000)).astype(int):
            model(x[:size])
        for size in range(largest - 10, largest):
            stepper(x[:size], y[:size])
            model.backward(model.forward(x[:size]))
        used.append(memory()[0])
    assert max(used[2:]) < used[1] + (1 << 20)


@linux
def test_running_out_of_memory_is_a_memory_error_and_the_model_survives():
    code = """
        import resource, numpy as np, cnn
        model = cnn.Sequential(cnn.Conv2d(1, 64, 3), cnn.BatchNorm2d(64), cnn.AdaptiveAvgPool2d(1))
        small, huge = (np.broadcast_to(np.uint8(1), (2, 1, n, n)) for n in (8, 8000))
        model(small)
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        for attempt in (
            lambda: model(huge),
            lambda: model.forward(huge),
            lambda: cnn.Linear(10**5, 10**5).weight,
            lambda: cnn.Linear(2**31 - 1, 2**31 - 1).weight,
            lambda: cnn.Conv2d(1, 1, 3, padding=2**16)(small),
            lambda: cnn.AdaptiveAvgPool2d(2**31 - 1)(small),
            lambda: cnn.AdaptiveAvgPool2d(2**31 - 1).forward(small),
        ):
            try:
                attempt()
            except MemoryError:
                print("refused", end=" ")
        print(model.backward(model.forward(small)).shape)
    """
    assert run_python(code) == "refused " * 7 + "(2, 1, 8, 8)"


@pytest.mark.parametrize("call", ["model(x)", "model.forward(x)", "trainer.step(x, y)"])
def test_ctrl_c_interrupts_a_call_that_would_take_minutes(call):
    """A timer that counts CPU time stands in for the key, so a busy machine changes nothing."""
    code = f"""
        import resource, signal, time, numpy as np, cnn
        layers = cnn.Conv2d(1, 8, 63, padding=31), cnn.MaxPool2d(128), cnn.Flatten()
        model = cnn.Sequential(*layers, input_shape=(1, 128, 128))
        trainer = cnn.Trainer(model, cnn.SGD())
        x, y = np.broadcast_to(np.uint8(1), (10_000, 1, 128, 128)), np.zeros(10_000, int)
        cnn.set_num_threads(1)
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 4,) * 2)
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted", model(x[:1]).shape)
    """
    assert run_python(code) == "interrupted (1, 8)"


def test_a_stage_that_runs_in_turns_gives_the_same_bits(monkeypatch):
    """The engine goes by the costs that it is told, so huge ones make every stage long."""

    def results():
        model = small_model()
        stepper = Stepper(model, cnn.Adam(), cnn.CrossEntropyLoss())
        stepper(*small_batch(37))
        return model.state_dict() | {size: model(small_batch(size)[0]) for size in (1, 37)}

    for name, threads in itertools.product(SCHEDULES, (1, 3)):
        with split(name, threads), monkeypatch.context() as patch:
            expected = results()
            patch.setattr(Stage, "cost", 1e11)
            assert_same_bits(results(), expected)


def test_import_loads_numpy_and_nothing_else_heavy():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import cnn
        print(*(set(sys.modules) - before))
    """
    loaded = run_python(code).split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert {name for name in packages if "cython" not in name} <= {"cnn", "cnn_ext", "numpy"}
    later = "cnn.training", "cnn.data", "cnn.lower", "numpy.random", "json", "cnn_ext._float64"
    assert not {*later} & {*loaded}


def test_the_package_is_typed():
    assert (ROOT / "cnn/py.typed").exists() and (ROOT / "cnn_ext/py.typed").exists()
    assert (ROOT / "cnn_ext/engine.pyi").exists()
