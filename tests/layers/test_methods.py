"""Every method of convolution, forced by name, with each epilogue, in each direction."""

import copy
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import porting, reference
from support.cases import cases, make_case
from support.checks import (
    SPLITS,
    assert_all_close,
    assert_same_bits,
    passes,
    skip_if_missing,
    split,
)
from support.sizes import two

import cnn
from cnn.core import runtime
from cnn.lower.conv.geometry import Axis
from cnn.lower.conv.methods import METHODS, forcing

FEW_EXAMPLES = settings(max_examples=settings().max_examples // 2)


def methods_used(model, x):
    """The labels of a training step's convolutions, such as "dx (direct)"."""
    model = cnn.Sequential(cnn.BatchNorm2d(x.shape[1]), model, cnn.Flatten())
    rows = cnn.profile(model, x, np.zeros(len(x), int), seconds=0).rows
    return {row.operation.partition("2d ")[2] for row in rows if row.operation.endswith(")")}


@st.composite
def convolutions(draw, method):
    """Mostly ones that `method` applies to."""
    sizes = st.sampled_from([16, 1, 3, 4, 8, 10, 24, 33, 70])
    inputs, outputs, groups = draw(sizes), draw(sizes), draw(st.sampled_from([1, 1, 1, 2, 3]))
    kernel, stride, dilation = two(draw, 1, 4), two(draw, 1, 3), two(draw, 1, 2)
    padding = two(draw, 0, 3)
    if method == "depthwise":
        inputs = outputs = draw(st.sampled_from([1, 1, 1, 2, 4, 8, 16]))
        groups = draw(st.sampled_from([2, 5, 16, 19]))
        if draw(st.integers(0, 3)):
            kernel = draw(st.integers(1, 3)), draw(st.sampled_from([3, 5, 7, 4, 9, 11]))
            stride, dilation = draw(st.sampled_from([(1, 1), (2, 1), (1, 2), (1, 3)]))
    elif method.startswith("direct") and draw(st.booleans()):
        dilation, padding = two(draw, 1, 7), two(draw, 0, 8)
    elif method in ("patches", "scatter"):
        groups, dilation = 1, dilation if method == "scatter" else 1
        if method == "scatter" and draw(st.booleans()):
            outputs, stride = draw(st.integers(1, 7)), 1
    elif method.startswith("samples"):
        inputs, outputs = min(inputs, 17), draw(st.integers(1, 17))
        stride, dilation, groups = 1, 1, 1
        kernel = 3 if "Winograd" in method else kernel
    elif method == "strips":
        kernel, stride, dilation, groups = draw(st.sampled_from([3, 5])), 1, 1, 1
        inputs, outputs = two(draw, 1, 4)
    elif method.startswith("Winograd"):
        spaced = draw(st.sampled_from(["neither", "stride", "dilation"]))
        stride = two(draw, 1, 3) if spaced == "stride" else (1, 1)
        dilation = two(draw, 1, 5) if spaced == "dilation" else 1
        kernel = tuple(step + draw(st.sampled_from([2, 1, 2, 3, 4, 6])) for step in stride)
        groups = 1
        if method.endswith("6") and (idle := draw(st.sampled_from([None, 0, 1]))) is not None:
            kernel, stride = (
                (1, size[1]) if idle == 0 else (size[0], 1) for size in (kernel, stride)
            )
            padding = (0, padding[1]) if idle == 0 else (padding[0], 0)
    arguments = inputs * groups, outputs * groups, kernel, stride, padding
    options = {"dilation": dilation, "groups": groups, "bias": draw(st.booleans())}
    kind = draw(st.sampled_from([cnn.Conv2d, cnn.Conv2d, cnn.ConvTranspose2d]))
    return kind(*arguments, **options), (inputs * groups, *two(draw, 1, 19))


def in_small_integers(layer, x, dy):
    """Their transforms and products are exact in bfloat16 too."""
    layer.weight = 4 * np.sign(layer.weight) * (1 + (np.abs(layer.weight) > layer.weight.std()))
    return layer, np.clip(x.round(), -3, 3), np.clip(dy.round(), -3, 3)


@pytest.mark.kernels
@pytest.mark.parametrize("method", [name for name in METHODS if "argmax" not in name])
@FEW_EXAMPLES
@given(data=st.data(), how=SPLITS)
def test_a_method_matches_the_reference_in_the_same_bits_on_any_threads(
    kernel_set, method, data, how
):
    layer, x, dy = in_small_integers(*data.draw(cases(convolutions(method))))
    with forcing(method), split(*how):
        assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy), 3e-5, floor=10)
    layer, x, dy = make_case(copy.deepcopy(layer), x.shape)
    with forcing(method), split(how[0], 1):
        serial = passes(copy.deepcopy(layer), x, dy)
    with forcing(method), split(*how):
        assert_same_bits(passes(layer, x, dy), serial)


def a_convolution_for(method, kind="Conv2d"):
    narrow = {"strips": 4, "samples": 4, "scatter": 3 if kind == "Conv2d" else 20}
    channels = narrow.get(method.partition(",")[0], 20)
    groups = channels if method == "depthwise" else 1
    return f"nn.{kind}({channels}, {channels}, 3, padding=1, groups={groups})", (2, channels, 6, 8)


@pytest.mark.parametrize("method", [name for name in METHODS if "argmax" not in name])
def test_a_forced_method_is_what_runs(kernel_set, method):
    skip_if_missing(method)
    text, shape = a_convolution_for(method)
    if method.startswith("Winograd"):
        text, shape = text.replace("20", "32"), (2, 32, 6, 8)
    model, x, _ = make_case(porting.expression("self.conv(x)", conv=text), shape)
    some = {"scatter": ["", "dx "], "samples, Winograd": ["", "dx "], "patches": ["dweight "]}
    directions = some.get(method, ["", "dx ", "dweight "])
    with forcing(method):
        assert {f"{direction}({method})" for direction in directions} <= methods_used(model, x)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
@pytest.mark.parametrize(
    "method", [name for name in METHODS if not re.search("bfloat16|argmax|patches", name)]
)
@pytest.mark.parametrize(
    "text",
    ["F.relu(self.conv(x) + x)", "F.relu6(self.norm(self.conv(x)))", "F.elu(x + self.conv(x))"],
)
def test_epilogues(kernel_set, text, method, kind):
    conv, shape = a_convolution_for(method, kind)
    module = porting.expression(text, conv=conv, norm=f"nn.BatchNorm2d({shape[1]})")
    model, x, dy = make_case(module, shape)
    model.norm.frozen = True
    with forcing(method), split("shared out", 3):
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), 3e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("dilation", [(5, 7), (6, 1), (1, 8), (30, 6)])
@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
def test_a_wide_dilation_is_cut_into_parts_that_read_no_padding(kernel_set, kind, dilation):
    conv = f"nn.{kind}(20, 20, 3, padding={dilation}, dilation={dilation})"
    model, x, dy = make_case(
        porting.expression("F.elu(x + self.conv(x))", conv=conv), (5, 20, 7, 9)
    )
    for how in ("as shipped", "shared out"):
        with forcing("direct"), split(how, 3):
            assert_all_close(passes(model, x, dy), reference.passes(model, x, dy))
            rows = cnn.profile(model, x, seconds=0).rows
    assert sum(row.flops for row in rows) < 0.6 * 2 * x.size * 20 * 9


@pytest.mark.kernels
@pytest.mark.parametrize("kernel", [(1, 5), (5, 1)])
@pytest.mark.parametrize(("channels", "shape"), [(20, (3, 9, 14)), (130, (1, 6, 7))])
def test_winograd_along_one_axis(kernel_set, kernel, channels, shape):
    """The wide one packs its weights on demand."""
    module = porting.expression(
        "F.elu(x + self.norm(self.conv(x)))",
        conv=f"nn.Conv2d({channels}, {channels}, {kernel}, padding='same')",
        norm=f"nn.BatchNorm2d({channels})",
    )
    model, x, dy = make_case(module, (shape[0], channels, *shape[1:]))
    model.norm.frozen = True
    with forcing("Winograd 6×6"), split("shared out", 3):
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), 3e-5)
        assert "dweight (Winograd 6×6)" in methods_used(model, x)


@pytest.mark.parametrize(
    ("walk", "tiles", "points"),
    [
        (Axis(14, 14, 3, 1, 1, 1).forward(), [(0, 4), (4, 4), (8, 3), (11, 3)], 22),
        (Axis(14, 14, 3, 1, 1, 1).paired(), [(0, 4), (4, 4), (8, 4), (12, 2)], 23),
        (Axis(8, 8, 3, 1, 1, 1).forward(), [(0, 4), (4, 4)], 12),
        (Axis(9, 9, 3, 1, 2, 2).forward(), [(0, 3), (6, 2), (1, 4)], 16),
    ],
)
def test_tiles_share_out_their_spare_room(walk, tiles, points):
    assert (walk.tiles(4), walk.points(6)) == (tiles, points)


@pytest.mark.kernels
@pytest.mark.parametrize("method", [name for name in METHODS if name.startswith("Winograd")])
@pytest.mark.parametrize(  # the last is packed on demand
    "shape", [(5, 16, 14, 13), (9, 34, 3, 6), (3, 16, 8, 21), (2, 144, 7, 5)], ids=str
)
def test_winograd_s_short_tiles_do_without_their_last_points(kernel_set, shape, method):
    skip_if_missing(method)
    conv = cnn.Conv2d(shape[1], shape[1], 3, padding=1, bias=False)
    conv, x, dy = in_small_integers(*make_case(conv, shape))
    with forcing(method), split("shared out", 3):
        assert_all_close(passes(conv, x, dy), reference.passes(conv, x, dy), 3e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", [cnn.Conv2d, cnn.ConvTranspose2d])
def test_a_batch_norm_folds_into_each_group(kernel_set, kind):
    layers = kind(6, 210, 3, 2, groups=3), cnn.BatchNorm2d(210)
    model, x, dy = make_case(cnn.Sequential(*layers), (2, 6, 5, 5))
    model[1].frozen = True
    assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), 3e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("method", ["Winograd 6×6", "Winograd 4×4"])
@pytest.mark.parametrize("dilation", [2, 3, 12])
@pytest.mark.parametrize("text", ["F.relu(self.conv(x) + x)", "F.elu(self.conv(x))"])
def test_winograd_takes_a_dilated_kernel(kernel_set, text, dilation, method):
    conv = f"nn.Conv2d(16, 16, 3, padding={dilation}, dilation={dilation})"
    model, x, dy = make_case(porting.expression(text, conv=conv), (2, 16, 11, 37))
    with forcing(method), split("shared out", 3):
        assert {f"({method})", f"dx ({method})", f"dweight ({method})"} <= methods_used(model, x)
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), 3e-5)
        assert_all_close({"y": model(x)}, {"y": reference.passes(model, x, dy)["y"]}, 3e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("method", ["Winograd 6×6", "Winograd 4×4"])
@pytest.mark.parametrize("kind", [cnn.Conv2d, cnn.ConvTranspose2d])
@pytest.mark.parametrize(
    ("channels", "window"),  # the widest is packed on demand
    [(16, (7, 2, 3)), (16, (7, 1, 0)), (16, ((2, 5), (1, 3), (0, 2))), (144, (4, 2, 1))],
    ids=str,
)
def test_winograd_takes_other_kernels_in_pieces(kernel_set, channels, window, kind, method):
    layers = kind(channels, channels, *window), cnn.BatchNorm2d(channels), cnn.SiLU()
    side = 13 if channels == 16 else 7
    model, x, dy = make_case(cnn.Sequential(*layers), (2, channels, side, side + 1))
    model[1].frozen = True
    with forcing(method), split("shared out", 2):
        assert all(method in label for label in methods_used(model, x))
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), 5e-5)


@pytest.mark.parametrize("kind", ["Conv2d", "ConvTranspose2d"])
def test_a_residual_block_s_convolution_is_one_operation_in_inference(kind):
    module = porting.expression(
        "F.silu(self.norm(self.conv(x)) + x)", conv=f"nn.{kind}(8, 8, 1)", norm="nn.BatchNorm2d(8)"
    )
    rows = cnn.profile(module, np.ones((1, 8, 4, 4), np.float32), seconds=0).rows
    assert [row.operation for row in rows[1:-2]] == [f"conv {kind} (direct)"]


@pytest.mark.kernels
@pytest.mark.parametrize("method", ["direct", "direct, bfloat16"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: cnn.Conv2d(1100, 80, 1), (3, 1100, 5, 5)),  # deeper than the cache holds
        (lambda: cnn.Conv2d(128, 130, 1, 2), (5, 128, 15, 15)),  # a copy that skips pixels
        (lambda: cnn.Conv2d(3, 5, 3), (2, 3, 40, 37)),  # blocks of over a thousand pixels
        (lambda: cnn.Conv1d(6, 20, 9, 2, 3), (2, 6, 2500)),
        (lambda: cnn.ConvTranspose1d(20, 6, 2, 3, 0, 2), (2, 20, 70)),  # pixels of bias alone
        (lambda: cnn.Linear(20, 70), (3, 5, 6, 20)),
    ],
)
def test_long_and_deep_products(kernel_set, method, layer, shape):
    layer, x, dy = in_small_integers(*make_case(layer(), shape))
    with forcing(method), split("as shipped", 3):
        assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy), 3e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("shape", [(37, 2, 9, 8), (18, 5, 61, 90)])  # the second has several bands
@pytest.mark.parametrize(("method", "kernel"), [("samples", (3, 4)), ("samples, Winograd", 3)])
def test_samples_in_lanes_with_a_short_last_slice(kernel_set, shape, pooled, method, kernel):
    conv = cnn.Conv2d(shape[1], 7, kernel, padding=(0, 2), bias=False)
    model, x, dy = make_case(cnn.Sequential(conv, *[cnn.MaxPool2d(2)] * pooled), shape)
    _, x, dy = in_small_integers(conv, x, dy)
    with forcing(method), split("as shipped", 3):
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), 3e-5)


@pytest.mark.kernels
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3), (2, 3), (3, 2)])
@pytest.mark.parametrize("kernel", [3, 5, 8, 9, 11])
def test_a_depthwise_convolution_of_a_signal(kernel_set, kernel, stride, dilation):
    """Alone, its channels are not padded."""
    alone = cnn.Conv1d(19, 19, kernel, stride, 2, dilation=dilation, groups=19)
    for model in alone, cnn.Sequential(copy.deepcopy(alone), cnn.SiLU()):
        layer, x, dy = make_case(model, (2, 19, 149))
        with forcing("depthwise"), split("shared out", 3):
            assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy))


@pytest.mark.kernels
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize(
    ("members", "shape"),
    [(1, (512, 9, 17)), (1, (512, 4, 5)), (4, (128, 7, 17)), (8, (256, 2, 13))],
)
def test_depthwise_rows_that_crowd_the_cache_go_through_a_ring(
    kernel_set, members, shape, stride, dilation
):
    conv = cnn.Conv2d(shape[0], shape[0], 3, stride, dilation, dilation, shape[0] // members)
    for batch in 1, 3:
        layer, x, dy = make_case(conv, (batch, *shape))
        with forcing("depthwise"), split("shared out", 3):
            assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy))


@pytest.mark.kernels
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(9, 18, 9), (7, 21, 7), (10, 20, 5)])
def test_a_depth_multiplier_is_depthwise_on_copies(kernel_set, inputs, outputs, groups):
    layer, x, dy = make_case(cnn.Conv2d(inputs, outputs, 3, groups=groups), (3, inputs, 6, 11))
    with forcing("depthwise"), split("shared out", 3):
        assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy))
        if outputs // groups < runtime.kernels_for().lanes:
            assert "dweight (depthwise)" in methods_used(layer, x)


@pytest.mark.kernels
@pytest.mark.parametrize("method", [name for name in METHODS if name[:4] in ("dire", "Wino")])
@pytest.mark.parametrize(
    "layers",
    [
        lambda: [cnn.Conv2d(208, 224, 3, padding=1)],
        lambda: [cnn.Conv2d(208, 200, 3, 2)],
        lambda: [cnn.Conv2d(208, 200, 3, bias=False), cnn.MaxPool2d(2)],
    ],
)
def test_a_small_batch_packs_wide_weights_on_demand(kernel_set, method, layers):
    model, x, dy = make_case(cnn.Sequential(*layers()), (2, 208, 7, 6))
    _, x, dy = in_small_integers(model[0], x, dy)
    if len(model) > 1 and "6×6" in method:  # its rounding would break ties at random
        x = x + np.random.default_rng(0).random(x.shape, np.float32)
    with forcing(method), split("as shipped", 3):
        assert_all_close(passes(model, x, dy), reference.passes(model, x, dy), 3e-5)
        assert "pack" not in str(cnn.profile(model, x, dy, loss=cnn.MSELoss(), seconds=0))


def test_plans_of_different_sizes_share_their_packed_weights(monkeypatch):
    kernels, packed = runtime.kernels_for(), []
    pack = kernels.PackWeights
    monkeypatch.setattr(kernels, "PackWeights", lambda *a: packed.append(a) or pack(*a))
    model, x, _ = make_case(cnn.Sequential(cnn.Conv2d(9, 9, 1), cnn.BatchNorm2d(9)), (1, 9, 7, 7))
    model(x), model(x[:, :, :5])
    model[1].running_var = np.full(9, 4.0)
    np.testing.assert_allclose(model(x), reference.passes(model, x, x)["inference"], atol=1e-4)
    assert len(packed) == 1


@pytest.mark.kernels
@pytest.mark.parametrize("batch", [1, 30])
@pytest.mark.parametrize("inputs", [1030, 1040])
def test_a_linear_layer_whose_weights_do_not_fit_the_cache(kernel_set, inputs, batch):
    layer, x, dy = make_case(cnn.Linear(inputs, 530), (batch, inputs))
    with split("as shipped", 3):
        assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy))


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ((cnn.BatchNorm2d(128), cnn.Conv2d(128, 384, 1)), (16, 128, 5, 5)),
        ((cnn.Conv2d(8, 48, (1, 9), padding=(0, 4)),), (1, 8, 3, 300)),
        ((cnn.Conv2d(8, 144, (1, 9), padding=(0, 4)),), (1, 8, 3, 300)),
    ],
)
def test_what_is_packed_and_when_does_not_follow_the_number_of_threads(kernel_set, layers, shape):
    model, x, dy = make_case(cnn.Sequential(*layers), shape)
    results = []
    for threads in 1, 2, 3, 4, 13:
        with forcing("direct"), split("as shipped", threads):
            results.append(passes(copy.deepcopy(model), x, dy))
        assert_same_bits(results[-1], results[0])


@pytest.mark.kernels
@pytest.mark.parametrize("method", ["direct", "direct, bfloat16"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (cnn.Conv2d(62, 72, 3, padding=1), (3, 62, 5, 6)),
        (cnn.Conv2d(270, 64, 1, 2), (2, 270, 9, 7)),
        (cnn.Conv2d(67, 192, 1), (2, 67, 15, 15)),  # the last band is not whole
        (cnn.Conv2d(192, 192, 2, groups=8), (1, 192, 20, 11)),
        (cnn.Conv2d(64, 64, 3, groups=8), (2, 64, 4, 5)),
    ],
    ids=repr,
)
def test_a_weight_gradient_from_a_banded_copy(kernel_set, layer, shape, method):
    layer, x, dy = in_small_integers(*make_case(copy.deepcopy(layer), shape))
    x = np.where(x > 1, x, np.float32(0))  # so many zeros are skipped
    with forcing(method), split("shared out", 3):
        assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy), 3e-5, floor=10)


@pytest.mark.kernels
def test_the_last_group_of_a_single_row_is_paired_whole(kernel_set):
    layer = cnn.Conv2d(96, 96, (1, 3), groups=2)
    layer, x, dy = in_small_integers(*make_case(layer, (1, 96, 1, 9)))
    with forcing("direct, bfloat16"):
        assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy), 3e-5, floor=10)


@pytest.mark.kernels
def test_a_wide_linear_layer_on_a_large_batch_is_packed(kernel_set):
    layer, x, dy = make_case(cnn.Linear(515, 259), (131, 515))
    assert_all_close(passes(layer, x, dy), reference.passes(layer, x, dy))
    rows = cnn.profile(layer, x, np.zeros(131, int), seconds=0).rows
    assert any("dweight (direct" in row.operation for row in rows)


def test_a_layer_of_a_large_network_keeps_its_packed_weights_few():
    """They come from main memory for each image, which here costs more than Winograd saves."""
    conv, x = cnn.Conv2d(96, 64, 3, padding=1), np.zeros((1, 96, 8, 8), np.float32)

    def method(outputs):
        model = cnn.Sequential(conv, cnn.Flatten(), cnn.Linear(4096, outputs))
        return next(r.operation for r in cnn.profile(model, x, seconds=0).rows if "Conv" in r[0])

    assert "Winograd 6×6" in method(1)
    assert "Winograd 6×6" not in method(1024)
