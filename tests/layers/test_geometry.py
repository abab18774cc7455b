"""Every small window on every small image: random draws would miss some of the corners."""

import itertools

import numpy as np
import pytest
from support import reference
from support.cases import make_case
from support.checks import assert_all_close, passes

import cnn

WINDOWS = {
    "max": lambda k, s, p, d, ceil: cnn.MaxPool2d(k, s, p, d, ceil_mode=ceil),
    "mean": lambda k, s, p, d, ceil: cnn.AvgPool2d(k, s, p, ceil, count_include_pad=d == 1),
    "convolution": lambda k, s, p, d, same: cnn.Conv2d(2, 3, k, s, "same" if same else p, d),
}


def layers_and_shapes(kind):
    for kernel, stride, dilation, option in itertools.product(
        (1, 2, 3, 4), (1, 2, 3), (1, 2), (False, True)
    ):
        for padding, side in itertools.product(range(kernel // 2 + 1), range(1, 6)):
            yield WINDOWS[kind](kernel, stride, padding, dilation, option), (1, 2, side, side + 3)


def is_possible(layer, shape):
    try:
        layer.output_shape(shape[1:])
    except ValueError:
        return False
    return True


@pytest.mark.kernels
@pytest.mark.parametrize("kind", WINDOWS)
def test_every_small_geometry_matches_the_reference(kind):
    for layer, shape in layers_and_shapes(kind):
        if is_possible(layer, shape):
            case = make_case(layer, shape)
            assert_all_close(passes(*case), reference.passes(*case), floor=1)
        else:
            with pytest.raises(ValueError, match="no output"):
                reference.run(layer, np.zeros(shape))


@pytest.mark.parametrize("kind", ["max", "mean"])
def test_pools_give_and_refuse_what_pytorch_does(torch, kind):
    from support import twin

    for layer, shape in layers_and_shapes(kind):
        x, module = np.arange(np.prod(shape), dtype=float).reshape(shape), twin.untrained(layer)
        if is_possible(layer, shape):
            np.testing.assert_allclose(layer(x), module(torch.tensor(x)), 1e-6)
        else:
            with pytest.raises(RuntimeError, match="too small"):
                module(torch.tensor(x))
