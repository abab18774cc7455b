"""What must hold for every entry of the table of layers."""

import contextlib
import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference
from support.cases import cases
from support.checks import SPLITS, assert_all_close, assert_close, assert_same_bits, passes, split
from support.table import LAYERS

import cnn
from cnn.graph.shapes import SHAPES
from cnn.nn import BUILT_IN

every_entry = pytest.mark.parametrize("name", LAYERS)
fewer = settings(max_examples=settings.default.max_examples // 3)
fewest = settings(max_examples=settings.default.max_examples // 6)


@pytest.mark.kernels
@every_entry
@given(data=st.data(), how=SPLITS)
def test_outputs_and_gradients_match_the_reference(name, kernel_set, data, how):
    layer, x, dy = data.draw(cases(LAYERS[name]))
    expected = reference.passes(layer, x, dy)
    with split(*how):
        actual = passes(layer, x, dy)
    assert actual.keys() == expected.keys()
    for key in expected:
        # The inputs are of order 1, and a sum of n products of order √n. Far less is cancellation.
        terms = dy.size / dy.shape[1] if key in layer.grads else 1
        assert_close(actual[key], expected[key], 3e-5, max(1, terms**0.5 / 4), key)
    assert all(array.dtype == np.float32 for array in actual.values())


@pytest.mark.kernels
@every_entry
@fewer
@given(data=st.data(), how=SPLITS)
def test_gradients_match_finite_differences(name, data, how):
    layer, x, _ = data.draw(cases(LAYERS[name], largest=1000))
    with split(how[0]):
        errors = cnn.check_gradients(layer, x, tolerance=1e-6, entries=3)
    assert "x" in errors


@every_entry
@fewest
@given(data=st.data(), how=SPLITS)
def test_the_thread_count_changes_no_bit(name, kernel_set, data, how):
    layer, x, dy = data.draw(cases(LAYERS[name]))
    with split(how[0], 1):
        serial = passes(copy.deepcopy(layer), x, dy)
    with split(how[0], max(how[1], 2)):
        assert_same_bits(passes(layer, x, dy), serial)


@every_entry
@fewer
@given(data=st.data())
def test_shapes_are_predicted_and_impossible_ones_refused(name, data):
    layer, shape = data.draw(LAYERS[name])
    x = np.ones((2, *shape), np.float32)
    try:
        cnn.Sequential(layer, input_shape=shape)
    except ValueError:
        with pytest.raises(ValueError, match="no output"):
            reference.run(layer, x)
        for call in (layer, layer.forward):
            with pytest.raises(ValueError, match=r"spans|no output|crops"):
                call(x)
    else:
        assert layer(x).shape[1:] == layer.output_shape(shape)
        assert layer(x[:0]).shape == layer.forward(x[:0]).shape == (0, *layer.output_shape(shape))


@every_entry
@fewer
@given(data=st.data())
def test_the_reference_matches_pytorch(name, torch, data):
    from support import twin

    layer, x, dy = data.draw(cases(LAYERS[name], largest=4000))
    ours, theirs = reference.passes(layer, x, dy), twin.passes(layer, x, dy)
    for key in ours.keys() | theirs.keys():
        error = 1e-7 if isinstance(layer, cnn.Hardsigmoid) else 1e-9  # PyTorch's 1/6 is a float32
        np.testing.assert_allclose(ours[key], theirs[key], error, 1e-9, err_msg=key, strict=True)


@every_entry
@fewest
@given(data=st.data())
def test_config_and_state_make_the_same_layer(name, data):
    layer, x, _ = data.draw(cases(LAYERS[name], largest=1000))
    again = type(layer)(*(layer if isinstance(layer, cnn.Sequential) else ()), **layer.config())
    again.load_state_dict(layer.state_dict())
    assert repr(again) == repr(layer)
    np.testing.assert_array_equal(again(x), layer(x))


def test_every_layer_and_operator_is_in_the_table():
    # Finite differences cannot check `detach`, and NumPy layers bring their own passes.
    missing = {*BUILT_IN, *SHAPES} - {"detach", "numpy"}
    for entries in LAYERS.values():

        @settings(max_examples=80, derandomize=True)
        @given(entries)
        def tick_off(drawn):
            layer, shape = drawn
            missing.discard(type(layer).__name__)
            with contextlib.suppress(ValueError):
                missing.difference_update(n.op for n in layer.graph(shape, training=True).nodes)

        tick_off()
    assert not missing


@pytest.mark.kernels
@given(case=cases(LAYERS["batch_norm"]), how=SPLITS, alone=st.booleans())
def test_running_statistics_match_the_reference(kernel_set, case, how, alone):
    layer, x, _ = case
    with split(*how):
        for batch in (x, x / 2 + 1):
            expected = layer.state_dict()
            if not layer.frozen:
                expected |= reference.running_statistics(layer, batch)
            (layer if alone else cnn.Sequential(layer)).forward(batch)
            assert_all_close(layer.state_dict(), expected, 1e-6, floor=1)
