"""A batch norm that a widening 1×1 convolution does in its weights."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import porting, reference
from support.cases import make_case
from support.checks import (
    SPLITS,
    assert_all_close,
    assert_close,
    assert_same_bits,
    passes,
    skip_if_missing,
    split,
)

import cnn
from cnn.core import runtime
from cnn.graph.passes import fuse
from cnn.lower.conv.methods import METHODS, forcing
from cnn.run.sessions import Training

Z = "self.norm(self.conv(x))"
ENDINGS = [
    Z,
    f"F.relu6({Z})",
    f"self.depthwise(F.silu({Z}))",
    f"F.max_pool2d(F.relu({Z}), 2)",
    f"F.relu(self.other(x) + {Z})",
    f"{Z} * self.norm(self.conv(x.tanh()))",
]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(fuse, "FOLD_FROM_VALUES", 0)
    monkeypatch.setattr(fuse, "FOLD_CYCLES", np.inf)


def case(text=Z, shape=(6, 13, 5, 4), outputs=37, conv="1, bias=False", norm=""):
    model = porting.expression(
        text,
        conv=f"nn.Conv2d({shape[1]}, {outputs}, {conv})",
        norm=f"nn.BatchNorm2d({outputs}, {norm})",
        other=f"nn.Conv2d({shape[1]}, {outputs}, 1)",
        depthwise=f"nn.Conv2d({outputs}, {outputs}, 3, padding=1, groups={outputs})",
    )
    return make_case(model, shape)


def is_folded(model, x):
    forward, _ = Training(model.graph(x.shape[1:], training=True), len(x)).programs
    return any(type(op).__name__ == "FoldWeights" for op in forward.ops)


@pytest.mark.kernels
@settings(max_examples=settings().max_examples // 2)
@given(
    text=st.sampled_from(ENDINGS),
    shape=st.tuples(st.integers(1, 9), st.integers(8, 35), st.integers(4, 9), st.integers(4, 9)),
    more=st.integers(0, 30),
    how=SPLITS,
)
def test_it_matches_the_reference_in_the_same_bits_on_any_threads(
    kernel_set, text, shape, more, how
):
    model, x, dy = case(text, shape, 2 * shape[1] + more)
    assert is_folded(model, x)
    expected = reference.passes(model, x, dy)
    with split(how[0], 1):
        serial = passes(copy.deepcopy(model), x, dy)
    with split(*how):
        assert_same_bits(passes(model, x, dy), serial)
    assert_all_close(serial, expected, 2e-5)


@pytest.mark.parametrize("method", [name for name in METHODS if not METHODS[name].bfloat16])
def test_every_method_reads_the_weights_after_they_are_folded(method):
    model, x, dy = case(f"F.max_pool2d({Z}, 2)", (16, 8, 6, 6), 16)
    expected = reference.passes(model, x, dy)
    with forcing(method):
        assert_all_close(passes(model, x, dy), expected, 2e-5)


def test_in_bfloat16_its_product_is_the_one_that_the_statistics_are_of(monkeypatch):
    skip_if_missing("direct, bfloat16")
    monkeypatch.setattr(runtime.kernels_for(), "bfloat16_support", lambda: "faster")
    model, x, dy = case(shape=(4, 64, 8, 8), outputs=128)
    model.precision = "bfloat16"
    expected, actual = reference.passes(model, x + 3, dy), passes(model, x + 3, dy)
    assert_close(actual["y"], expected["y"])
    assert_all_close(actual, expected, 2e-2)


def test_it_recovers_from_a_step_that_left_nan_beside_the_weights():
    model, x, dy = case()
    expected, good = reference.passes(model, x, dy), copy.deepcopy(model.state_dict())
    model.conv.get_parameter("weight").storage[...] = np.nan
    model.norm.get_parameter("weight").storage[...] = np.nan
    model.load_state_dict(good)
    assert_all_close(passes(model, x, dy), expected, 2e-5)
    cnn.Trainer(model, cnn.SGD(lr=0.1, clip_norm=1), cnn.MSELoss()).step(x, dy)
    assert np.isfinite(model.conv.weight).all()


def test_a_norm_that_is_called_twice_takes_its_batches_in_order(monkeypatch):
    text = "(lambda a, b: self.norm(b) * self.norm(a))(self.conv(x), self.other(x))"
    model, x, _ = case(text, norm="momentum=0.5")
    unfolded = copy.deepcopy(model)
    model.forward(x + 2)
    monkeypatch.setattr(fuse, "FOLD_CYCLES", 0)
    unfolded.forward(x + 2)
    assert_all_close(model.state_dict(), unfolded.state_dict())


@pytest.mark.kernels
def test_its_gradients_match_finite_differences():
    model, x, _ = case(f"{Z}.tanh()")
    assert is_folded(model, x)
    cnn.check_gradients(model, x)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_it_keeps_the_running_statistics(momentum):
    model, x, _ = case(norm=f"momentum={momentum}")
    expected = reference.running_statistics(model.norm, reference.run(model.conv, x + 2)[0])
    model.forward(x + 2)
    assert_all_close({key: model.norm.state_dict()[key] for key in expected}, expected)


@pytest.mark.parametrize("frozen", ["conv.weight", "norm.weight", "norm.bias", None])
def test_steps_with_some_weights_left_out_match_those_without_folding(frozen, monkeypatch):
    model, x, y = case(f"F.relu6({Z})", norm=f"affine={bool(frozen)}")
    if frozen:
        model.get_parameter(frozen).frozen = True

    def trained():
        trainer = cnn.Trainer(copy.deepcopy(model), cnn.SGD(lr=0.5, momentum=0.9), cnn.MSELoss())
        for _ in range(3):
            trainer.step(x, y)
        return trainer.model.state_dict()

    folded = trained()
    monkeypatch.setattr(fuse, "FOLD_CYCLES", 0)
    assert_all_close(folded, trained())


def test_weights_that_cancel_what_the_channels_share_lose_no_more_than_the_convolution_does():
    """With a covariance in float32, this variance would be all rounding."""
    model, x, dy = case(shape=(8, 16, 9, 9))
    weight = model.conv.weight
    model.conv.weight = weight - weight.mean(axis=1, keepdims=True)
    x = x + 3000 * x[:, :1]
    assert_close(model.forward(x), reference.passes(model, x, dy)["y"], 1e-3)


@pytest.mark.parametrize(
    "conv", ["1", "3, padding=1, bias=False", "1, groups=2, bias=False", "1, 2, 1, bias=False"]
)
def test_other_convolutions_are_not_folded(conv):
    model, x, dy = case(shape=(6, 16, 3, 3), outputs=48, conv=conv)
    assert not is_folded(model, x)
    assert_close(model.forward(x), reference.passes(model, x, dy)["y"])
