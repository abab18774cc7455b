"""bfloat16: where it is used, and its error."""

import copy

import numpy as np
import pytest
from support import porting, reference
from support.cases import make_case
from support.checks import assert_same_bits, passes, skip_if_missing, split

import cnn
from cnn.core import runtime
from cnn.lower import batch_norm
from cnn.lower.conv.methods import forcing


@pytest.mark.parametrize("rectified", [False, True])
@pytest.mark.parametrize(
    ("method", "bound"), [("direct, bfloat16", 3e-3), ("Winograd 4×4, bfloat16", 5e-3)]
)
def test_bfloat16_stays_within_its_stated_error(kernel_set, method, bound, rectified):
    """Root mean square, against float64. The lower bound shows that the operands were rounded."""
    skip_if_missing(method)
    layer, x, dy = make_case(cnn.Conv2d(64, 64, 3, padding=1, bias=False), (2, 64, 14, 14))
    x = np.maximum(x, 0) if rectified else x
    with forcing(method):
        actual = passes(layer, x, dy)
    for key, expected in reference.passes(layer, x, dy).items():
        assert 1e-3 < np.linalg.norm(actual[key] - expected) / np.linalg.norm(expected) < bound, key


@pytest.mark.parametrize(
    ("precision", "support", "used"),
    [
        ("float32", "faster", False),
        ("auto", "faster", True),
        ("auto", "native", False),
        ("bfloat16", "native", True),
        ("bfloat16", "emulated", False),
        ("bfloat16", "missing", False),
    ],
)
def test_a_precision_takes_bfloat16_only_where_the_cpu_has_it(
    monkeypatch, precision, support, used
):
    skip_if_missing("direct, bfloat16")
    monkeypatch.setattr(runtime.kernels_for(), "bfloat16_support", lambda: support)
    model = cnn.Sequential(cnn.Conv2d(128, 128, 1))
    model.precision = precision
    rows = cnn.profile(model, np.ones((1, 128, 8, 8), np.float32), seconds=0).rows
    assert any("bfloat16" in row.operation for row in rows) == used


@pytest.fixture
def halving(kernel_set, monkeypatch):
    """Every batch norm after a convolution keeps bfloat16 copies, and nothing else is rounded."""
    skip_if_missing("direct, bfloat16")
    monkeypatch.setattr(runtime.kernels_for(), "bfloat16_support", lambda: "faster")
    monkeypatch.setattr(batch_norm, "HALVE_FROM_VALUES", 0)
    with forcing("direct"):
        yield


def normalised(text, shape):
    conv, norm = f"nn.Conv2d({shape[1]}, {shape[1]}, 1, bias=False)", f"nn.BatchNorm2d({shape[1]})"
    model, x, dy = make_case(porting.expression(text, conv=conv, norm=norm), shape)
    model.precision = "bfloat16"
    return model, x, dy


@pytest.mark.kernels
@pytest.mark.usefixtures("halving")
@pytest.mark.parametrize("shape", [(5, 3, 9, 7), (2, 300, 6, 5), (2, 32, 30, 31)])
@pytest.mark.parametrize(
    "text",
    [
        "self.norm(self.conv(x))",
        "F.silu(self.norm(self.conv(x))) * x",  # the only dy here that is halved too
        "x + self.norm(self.conv(x))",
        "F.avg_pool2d(F.silu(self.norm(self.conv(x))), 2)",
    ],
)
def test_what_a_batch_norm_keeps_stays_within_its_stated_error(text, shape):
    model, x, dy = normalised(text, shape)
    expected = reference.passes(model, x, dy)
    with split("shared out", 1):
        serial = passes(copy.deepcopy(model), x, dy)
    with split("shared out", 3):
        assert_same_bits(passes(model, x, dy), serial)
    errors = {k: np.linalg.norm(serial[k] - e) / np.linalg.norm(e) for k, e in expected.items()}
    assert errors["inference"] < 1e-5
    assert 3e-4 < errors["y"] < 3e-3 and errors["dx"] < 4e-3
    assert max(errors.values()) < 1e-2


@pytest.mark.usefixtures("halving")
def test_rounding_does_not_give_a_constant_channel_a_spread():
    model, x, _ = normalised("self.norm(self.conv(x))", (4, 5, 6, 6))
    y = model.forward(np.full_like(x, 37.3))
    np.testing.assert_allclose(y, np.broadcast_to(model.norm.bias[:, None, None], y.shape), 1e-6)


@pytest.mark.usefixtures("halving")
def test_a_batch_norm_does_not_round_the_caller_s_array():
    model, x, dy = make_case(cnn.Sequential(cnn.BatchNorm2d(5), cnn.Tanh()), (4, 5, 6, 6))
    model.precision, x = "bfloat16", x + 1000
    np.testing.assert_allclose(model.forward(x), reference.passes(model, x, dy)["y"], atol=1e-3)
