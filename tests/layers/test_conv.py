import numpy as np
import pytest
from support import reference
from support.cases import make_case
from support.checks import assert_all_close, assert_close, passes, split

import cnn
from cnn.lower.conv.methods import forcing


@pytest.fixture
def winograd():
    with forcing("Winograd 6×6"):
        yield


def winograd_errors(shape, outputs, kernel, spread):
    """The largest error of each result, as a share of its largest value."""
    kind = cnn.Conv2d if len(shape) == 4 else cnn.Conv1d
    layer, x, dy = make_case(kind(shape[1], outputs, kernel, padding="same"), shape)
    x, dy = spread(x), spread(dy)
    y, backward = reference.run(layer, x)
    dx, grads = backward(dy.astype(np.float64))
    actual, expected = passes(layer, x, dy), {"y": y, "dx": dx, "weight": grads["weight"]}
    return {key: np.abs(actual[key] - e).max() / np.abs(e).max() for key, e in expected.items()}


WINOGRAD_SIZES = [
    ((16, 16, 32, 32), 16, 3),
    ((8, 64, 15, 17), 48, 3),
    ((4, 512, 8, 8), 256, 3),
    ((8, 32, 16, 15), 64, 5),
    ((4, 16, 16, 15), 48, 7),
    ((4, 64, 301), 72, 3),
    ((2, 32, 1000), 48, 15),
]
SPREADS = {
    "normal": lambda a: a,
    "rectified": lambda a: np.maximum(a, 0),
    "far from zero": lambda a: a + 100,
    "heavy tails": lambda a: a**5,
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("size", WINOGRAD_SIZES, ids=str)
@pytest.mark.usefixtures("winograd")
def test_winograd_stays_within_a_ten_thousandth_of_float64(kernel_set, size, spread):
    assert max(winograd_errors(*size, SPREADS[spread]).values()) < 1e-4


@pytest.mark.parametrize("scale", [1e-30, 1e34])
@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.usefixtures("winograd")
def test_winograd_at_extreme_magnitudes(kernel_set, kernel, scale):
    layer, x, _ = make_case(cnn.Conv2d(32, 32, kernel, bias=False), (4, 32, 16, 16))
    x = (x + 3) * np.float32(scale / 3)
    assert_close(layer(x), reference.run(layer, x)[0], 1e-4)


@pytest.mark.usefixtures("winograd")
def test_winograd_keeps_its_bound_for_edge_filters_on_a_bright_image(kernel_set):
    layer, x, _ = make_case(cnn.Conv2d(32, 64, 3, bias=False), (16, 32, 16, 16))
    layer.weight = layer.weight - layer.weight.mean(axis=(2, 3), keepdims=True)
    x += 100 * x.std()
    expected, _ = reference.run(layer, x)
    assert np.abs(layer(x) - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("method", ["Winograd 6×6", "Winograd 4×4", "Winograd 4×4, bfloat16"])
@pytest.mark.parametrize("blank", [7, 13])  # the second starts within a short tile
def test_a_blank_patch_gives_exactly_zero_and_so_no_gradient(kernel_set, kernel, method, blank):
    conv = cnn.Conv2d(32, 32, kernel, bias=False)
    layer, x, dy = make_case(cnn.Sequential(conv, cnn.ReLU()), (4, 32, 20, 20))
    x[..., blank:, :] = 0
    with forcing(method):
        assert not layer.forward(x)[..., blank:, :].any()
    dx = layer.backward(dy)
    assert np.abs(dx[..., blank - 1 + kernel :, :]).max() < 1e-4 * np.abs(dx).max()


@pytest.mark.usefixtures("winograd")
def test_a_blank_stretch_of_a_signal_gives_exactly_zero(kernel_set):
    layer, x, _ = make_case(cnn.Conv1d(32, 32, 5, bias=False), (4, 32, 40))
    x[..., 11:] = 0
    assert not layer(x)[..., 11:].any()


@pytest.mark.kernels
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [(0, 0), (7, 8), (15, 15)])
@pytest.mark.parametrize(("channels", "kernel"), [(3, 3), (3, 5), (32, 3), (32, 5)])
def test_a_special_value_stays_within_its_tiles(kernel_set, value, place, channels, kernel):
    conv, reach = cnn.Conv2d(channels, channels, kernel, padding="same"), kernel // 2
    layer, x, dy = make_case(conv, (3, channels, 16, 16))
    x[1, 2][place] = dy[1, 2][place] = value
    reached, tiles = np.zeros(x.shape, bool), np.zeros(x.shape, bool)
    spans = [(max(i - reach, 0), i + reach) for i in place]
    reached[1, :, *(slice(first, last + 1) for first, last in spans)] = True
    tiles[1, :, *(slice(first // 4 * 4, last // 4 * 4 + 4) for first, last in spans)] = True
    results = passes(layer, x, dy)
    for key in ("inference", "y", "dx"):
        assert not np.isfinite(results[key][reached]).any()
        assert np.isfinite(results[key][~tiles]).all()


@pytest.mark.kernels
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ((3, 5, 3, 1, 1), (2, 3, 3, 1025)),  # a row longer than a block of pixels
        ((3, 9, 7, 2, 3), (1, 3, 130, 67)),  # many blocks of rows
        ((2, 70, 1), (130, 2, 1, 1)),  # many samples in a block
        ((130, 130, 3, 1, 1), (3, 130, 2, 2)),  # more weights than pixels
        ((70, 200, 3, 1, 1), (1, 70, 12, 12)),  # Winograd, shared out by columns
        ((17, 17, 3, 1, 1), (2, 17, 50, 49)),  # Winograd, with many blocks of tiles
        ((70, 150, 3, 1, 1), (1, 70, 44, 45)),  # and many bands of channels for dweight
        ((4, 4, 2, 5, 6), (2, 4, 3, 3)),  # windows of padding alone, and inputs never read
        ((20, 9, 3, 1, 1), (3, 20, 1, 1)),  # taps that read only padding
        ((16, 16, (1, 3), 1, 0, (1, 3)), (1, 16, 2, 7)),  # parts of dx as narrow as dy
        ((20, 9, 5, 2, 2), (3, 20, 2, 3)),
        ((9, 9, 3, 1, 20, 20, 9), (2, 9, 5, 5)),  # a dilation wider than the image
    ],
)
def test_shapes_beyond_those_that_the_table_draws(kernel_set, arguments, shape, threads):
    layer, x, dy = make_case(cnn.Conv2d(*arguments), shape)
    with split("as shipped", threads):
        assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy), 3e-5)


@pytest.mark.parametrize(
    ("kernel", "stride", "expected"),
    [(2, 1, [[10, 6], [7, 4]]), (3, 2, [[10]]), (4, 1, [[10, 10], [10, 10]]), (1, 3, [[1]])],
)
def test_same_padding_puts_the_extra_row_at_the_bottom_and_right(kernel, stride, expected):
    layer = cnn.Conv2d(1, 1, kernel, stride, "same", bias=False)
    layer.weight = np.ones((1, 1, kernel, kernel))
    assert layer(np.float32([[[[1, 2], [3, 4]]]]))[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("init", "deviation"),
    [("he", (2 / 288) ** 0.5), ("xavier", (2 / (288 + 576)) ** 0.5), ("torch", (3 * 288) ** -0.5)],
)
def test_initialisations(init, deviation):
    model = cnn.Sequential(
        cnn.Conv2d(32, 64, 3, init=init), cnn.Linear(288, 576, init=init), seed=0
    )
    for layer in model:
        assert layer.weight.std() == pytest.approx(deviation, rel=0.02)
        assert abs(layer.weight.mean()) < 0.03 * deviation
        assert layer.bias.any() == (init == "torch")
    assert cnn.Conv2d(1, 1, 1).init == cnn.Linear(1, 1).init == "he"


def test_taps_that_read_only_padding_cost_nothing():
    model, x = cnn.Sequential(cnn.Conv2d(32, 32, 3, padding=1)), np.ones((1, 32, 1, 1), np.float32)
    assert sum(row.flops for row in cnn.profile(model, x, seconds=0).rows) == 2 * 32 * 32


@pytest.mark.kernels
def test_such_taps_lose_the_gradient_that_a_larger_image_gave_them(kernel_set):
    layer, x, dy = make_case(cnn.Conv2d(20, 36, 3, padding=1, groups=2), (70, 20, 4, 4))
    passes(layer, x, dy)
    x, dy = x[:, :, :1], dy[:, :, :1]
    with forcing("direct"), split("shared out", 3):
        assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy))
