"""What every layer promises about arrays, passes and state."""

import numpy as np
import pytest
from support.cases import make_case
from support.checks import (
    assert_close,
    assert_same_bits,
    channels_last,
    passes,
    small_batch,
    small_model,
    split,
)

import cnn


def misaligned(x):
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


def in_records(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("flag", np.uint8)])
    records["value"] = x
    return records["value"]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "channels last": channels_last,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "cropped": lambda x: np.pad(x, 1)[(slice(1, -1),) * x.ndim],
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "misaligned": misaligned,
    "records": in_records,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}


@pytest.mark.kernels
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [(3, 17, 5, 18), (2, 3, 4, 1), (2, 3, 1, 4), (3, 2100), (2, 3, 5), (2, 3, 2, 3, 2), (5,)],
)
def test_any_layout_gives_the_same_bits(kernel_set, layout, shape):
    layer, x, dy = make_case(cnn.Normalize(0, 1), shape)
    pixels, arrange = (40 * np.abs(x)).clip(0, 255).astype(np.uint8), LAYOUTS[layout]
    with split("shared out", 3):
        for _ in range(2):  # the second call takes the shortcut for a known shape
            results = passes(layer, arrange(x), arrange(dy))
            assert_same_bits(results, {"inference": x, "y": x, "dx": dy})
            np.testing.assert_array_equal(layer(arrange(pixels)), pixels / np.float32(255))


def test_a_broadcast_array_is_read_as_its_values():
    model, x = small_model(), np.broadcast_to(np.float32(0.5), (3, 1, 8, 8))
    np.testing.assert_array_equal(model(x), model(x.copy()))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.longdouble, list])
def test_floats_are_computed_in_float32(dtype):
    model, x = small_model(), small_batch()[0].astype(np.float16)
    y = model(x.tolist() if dtype is list else x.astype(dtype))
    np.testing.assert_array_equal(y, model(x.astype(np.float32)), strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint16, bool, complex, object, str])
def test_other_types_are_refused_with_the_remedy(dtype):
    model = small_model()
    model(small_batch()[0])
    for call in (model, model.forward):
        with pytest.raises(TypeError, match=r"x\.astype\(np\.float32\)"):
            call(small_batch()[0].astype(dtype))


@pytest.mark.parametrize("layer", [cnn.ReLU(inplace=True), cnn.Flatten(), cnn.Sequential()])
def test_inputs_are_never_written_and_results_never_overwritten(layer):
    layer, x, dy = make_case(layer, (4, 6))
    arrays = {"x": x, "dy": dy} | passes(layer, x, dy)
    before = {key: array.copy() for key, array in arrays.items()}
    for result in passes(layer, x, dy).values():
        result[...] = 7
    passes(layer, -x, -dy)
    assert_same_bits(arrays, before)


def test_gradients_are_replaced_not_overwritten_or_added_to():
    layer, x, dy = make_case(cnn.Linear(6, 3), (4, 6))
    first, second = passes(layer, x, dy), passes(layer, x, 2 * dy)
    np.testing.assert_array_equal(second["weight"], 2 * first["weight"])


def test_backward_uses_x_as_it_was_during_forward():
    layer, x, dy = make_case(cnn.Linear(6, 3), (4, 6))
    expected = dy.T @ x
    layer.forward(x)
    x[...] = 0
    layer.backward(dy)
    assert_close(layer.grads["weight"], expected)


def test_backward_needs_a_forward_pass():
    model, (x, _) = small_model(), small_batch()
    with pytest.raises(RuntimeError, match=r"call forward\(x\)"):
        model.backward(model(x))


def test_backward_refuses_weights_that_changed_since_forward():
    model, (x, _) = small_model(), small_batch()
    y = model.forward(x)
    model.backward(y)
    cnn.SGD().step(model)
    with pytest.raises(RuntimeError, match="weights have changed since forward"):
        model.backward(y)


def test_a_wrong_dy_is_refused_and_loses_nothing():
    model, (x, _) = small_model(), small_batch()
    y = model.forward(x)
    with pytest.raises(ValueError, match=r"dy has shape \(3, 6\), but forward returned \(6, 3\)"):
        model.backward(y.T)
    with pytest.raises(TypeError, match="must hold floats"):
        model.backward(np.ones(y.shape, np.uint8))
    assert model.backward(y).shape == x.shape


def test_inference_changes_no_state():
    model = small_model()
    before = model.state_dict() | model.random_state()
    model(small_batch()[0])
    assert_same_bits(model.state_dict() | model.random_state(), before)


def test_batch_norm_refuses_one_value_per_channel_unless_frozen():
    layer, x = cnn.BatchNorm2d(3), np.ones((1, 3, 1, 1), np.float32)
    assert (layer.min_batch((3, 1, 1)), layer.min_batch((3, 1, 2))) == (2, 1)
    with pytest.raises(ValueError, match="batch of at least 2"):
        layer.forward(x)
    layer.frozen = True
    np.testing.assert_array_equal(layer.forward(x), layer(x))


def test_state_dict_holds_copies_and_load_copies_them_in():
    model, other = small_model(0), small_model(1)
    state = model.state_dict()
    other.load_state_dict(state)
    state["0.weight"][...] = 0
    assert model[0].weight.any()
    assert_same_bits(other.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="read-only"):
        model[0].weight[0] = 0


def test_state_dict_has_the_keys_shapes_and_types_of_pytorch(torch):
    from support import twin

    model = small_model()
    theirs = twin.untrained(model).state_dict()
    described = [
        [(key, a.shape, a.dtype) for key, value in state.items() for a in [np.asarray(value)]]
        for state in (model.state_dict(), theirs)
    ]
    assert described[0] == described[1]
    model.load_state_dict(theirs)
    np.testing.assert_array_equal(model[0].weight, theirs["0.weight"])


def test_a_mismatch_lists_every_problem_and_changes_nothing():
    model, state = small_model(0), small_model(1).state_dict()
    before = model.state_dict()
    state |= {"6.weight": state["6.weight"].T, "extra": state.pop("1.bias")}
    with pytest.raises(ValueError) as caught:
        model.load_state_dict(state)
    for problem in ("1.bias (5,) is missing", "extra (5,) is not expected", "(80, 3) instead of"):
        assert problem in str(caught.value)
    assert_same_bits(model.state_dict(), before)


def test_loading_settles_sizes_that_were_left_open():
    def model(inputs):
        layers = cnn.Conv2d(inputs, 6, 1, groups=2), cnn.BatchNorm2d(None), cnn.Flatten()
        return cnn.Sequential(*layers, cnn.Linear(None, 2))

    source, target, x = model(4), model(None), np.ones((1, 4, 2, 2), np.float32)
    with pytest.raises(ValueError, match="does not know its in_channels"):
        target.state_dict()
    y = source(x)
    target.load_state_dict(source.state_dict())
    assert (target[0].in_channels, target[1].num_features, target[3].in_features) == (4, 6, 24)
    np.testing.assert_array_equal(target(x), y)
