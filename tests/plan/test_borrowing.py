"""Arrays that lie as the kernels' tensors do are used in place, with the same results."""

import copy
import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cases import cases, make_case
from support.checks import SPLITS, assert_same_bits, channels_last, passes, split
from support.table import LAYERS

import cnn
from cnn.run.sessions import Inference

pytestmark = pytest.mark.kernels


def scattered(array):
    """The same values with their axes in the same order, but in a layout that no tensor has."""
    wider = np.empty_like(array, shape=(2 * len(array), *array.shape[1:]))
    wider[::2] = array
    return wider[::2] if len(array) > 1 else array.astype(np.float64)[::-1]


def before_a_hole(array, channel_axis=-1):
    """A read-only copy, by default channels-last, that ends where readable memory does."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    pixels = np.moveaxis(array, 1, channel_axis)
    result = memory[size - array.nbytes : size].view(array.dtype).reshape(pixels.shape)
    result[...] = pixels
    for start, length, access in (0, size, mmap.PROT_READ), (size, mmap.PAGESIZE, 0):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(length), access) == 0
    return np.moveaxis(result, channel_axis, 1)


def assert_layout_changes_nothing(layer, x, dy):
    for axis in 1, -1:
        guarded = before_a_hole(x, axis), before_a_hole(dy, axis)
        # These sum along the planes of NCHW, so only arrays in one order agree to the bit.
        sums = {node.op for node in layer.graph(x.shape[1:]).nodes}
        plain = guarded if sums & {"batch_norm", "group_norm", "prelu"} else (x, dy)
        expected = passes(copy.deepcopy(layer), *map(scattered, plain))
        assert_same_bits(passes(copy.deepcopy(layer), *guarded), expected)


@given(data=st.data(), how=SPLITS)
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "dropout"])
def test_the_layout_changes_no_bit_and_nothing_outside_is_touched(name, data, how):
    with split(*how):
        assert_layout_changes_nothing(*data.draw(cases(LAYERS[name], largest=4000)))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(cnn.Conv2d(16, 16, 3, groups=8), (2, 16, 5, 5)), (cnn.Linear(1040, 16), (3, 1040))],
    ids=repr,
)
def test_kernels_that_read_whole_vectors_get_a_copy(kernel_set, layer, shape):
    layer, x, dy = make_case(copy.deepcopy(layer), shape)
    assert_layout_changes_nothing(layer, x, dy)
    session = Inference(layer.graph(shape[1:]), len(x))
    assert all(op.overread is None or not op.overread.borrowable for op in session.program.ops)


def test_a_step_reads_nothing_past_its_batch(kernel_set):
    layers = cnn.Conv2d(1, 6, 5), cnn.MaxPool2d(2), cnn.Flatten()
    model, x, _ = make_case(cnn.Sequential(*layers), (4, 1, 12, 12))
    twin, labels = copy.deepcopy(model), np.arange(4)
    cnn.Trainer(model, cnn.SGD(lr=1)).step(before_a_hole(x), labels)
    cnn.Trainer(twin, cnn.SGD(lr=1)).step(scattered(x), labels)
    assert_same_bits(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("layer", [cnn.Tanh(), cnn.GELU(), cnn.BatchNorm2d(16)], ids=repr)
def test_backward_does_not_see_later_changes_to_x_or_y(kernel_set, layer):
    layer, x, dy = make_case(copy.deepcopy(layer), (2, 16, 3, 4))
    x = channels_last(x)
    y = layer.forward(x)
    expected = layer.backward(dy)
    x[...] = y[...] = np.nan
    np.testing.assert_array_equal(layer.backward(dy), expected)


@pytest.mark.parametrize("size", [16, 37])
def test_a_matching_array_is_not_copied(kernel_set, size):
    session = Inference(cnn.ReLU().graph((size,)), 2)
    inner = session.program.ops[0].tensors[0]
    x, y = np.ones((2, size), np.float32), np.empty((2, size), np.float32)
    session.program.run(2, x, y)
    assert np.isnan(inner.view(2, x.dtype)).all()
    assert (y == 1).all()
    session.program.run(2, scattered(x), y)
    assert (inner.view(2, x.dtype)[0] == 1).all()


def test_a_single_sample_is_not_copied_whatever_its_stride(kernel_set):
    session = Inference(cnn.ReLU().graph((16,)), 1)
    x, y = np.ones((1, 40), np.float32)[:, :16], np.empty((1, 16), np.float32)
    session.program.run(1, x, y)
    assert np.isnan(session.program.ops[0].tensors[0].view(1, x.dtype)).all()
    assert (y == 1).all()
