import numpy as np
import pytest
from support.checks import assert_close, assert_same_bits, small_batch, small_model

import cnn


def test_summary_gives_shapes_parameters_and_flops():
    rows = [line.split() for line in small_model().summary().splitlines()]
    assert rows[2][-3:] == ["5×8×8", "50", "5,760"]
    assert rows[-2] == ["6", "Linear(80,", "3)", "3", "243", "480"]
    assert rows[-1] == ["total", "303", "6,240"]
    with pytest.raises(ValueError, match="input_shape"):
        cnn.Sequential(cnn.ReLU()).summary()


def test_a_mismatch_names_the_layer_and_both_sizes():
    layers = cnn.Flatten(), cnn.Residual(cnn.Sequential(cnn.ReLU(), cnn.Linear(60, 64)))
    message = r"layer 1\.body\.1: Linear expects 60 features, but its input has 64"
    with pytest.raises(ValueError, match=message):
        cnn.Sequential(*layers, input_shape=(1, 8, 8))
    with pytest.raises(ValueError, match=message):
        cnn.Sequential(*layers)(small_batch()[0])


def test_a_refused_input_settles_no_size():
    model = cnn.Sequential(cnn.Conv2d(None, 2, 3), cnn.MaxPool2d(4))
    with pytest.raises(ValueError, match="layer 1"):
        model(np.zeros((1, 8, 8, 5), np.float32))
    assert model(np.zeros((1, 3, 8, 8), np.float32)).shape == (1, 2, 1, 1)
    assert model.input_shape == (3, 8, 8)


def test_a_model_without_linear_layers_takes_any_image_size():
    model = cnn.Sequential(cnn.Conv2d(1, 2, 3), input_shape=(1, 8, 8))
    for side in [*range(3, 20), 3]:  # more shapes than it keeps plans for
        assert model(np.ones((1, 1, side, 5))).shape == (1, 2, side - 2, 3)


def test_the_seed_fixes_the_weights_whenever_they_are_drawn():
    late = cnn.Sequential(*(type(layer)(**layer.config()) for layer in small_model()), seed=0)
    late(small_batch()[0])
    assert_same_bits(late.state_dict(), small_model(0).state_dict())
    assert (small_model(1)[0].weight != late[0].weight).all()


@pytest.mark.parametrize("seed", [None, 0])
def test_equal_layers_get_different_weights(seed):
    first, second = cnn.Sequential(cnn.Linear(4, 4), cnn.Linear(4, 4), seed=seed)
    assert (first.weight != second.weight).all()


def test_a_layer_that_holds_weights_keeps_them():
    layer = cnn.Linear(4, 4)
    weight = layer.weight
    np.testing.assert_array_equal(cnn.Sequential(layer, seed=1)[0].weight, weight)


def test_slices_share_weights_and_activations_match_them():
    model, (x, _) = small_model(), small_batch()
    assert len(model) == 7 and model[:3][0] is model[0] and model[-1] is list(model)[6]
    assert model[4:].input_shape == (5, 4, 4)
    outputs = model.activations(x)
    assert len(outputs) == len(model)
    for index, output in enumerate(outputs, 1):
        assert_close(model[:index](x), output)
        assert_close(model[index:](output), model(x))
