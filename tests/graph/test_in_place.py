"""A write in place gives PyTorch's result, or is refused with the line that would have differed."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import porting
from support.checks import assert_close

import cnn

MEMBERS = [
    "self.same, self.relu, self.drop = nn.Identity(), nn.ReLU(True), nn.Dropout(inplace=True)",
    "self.chain = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Tanh())",
    "self.flat = nn.Sequential(nn.Flatten(), nn.Hardtanh(inplace=True), nn.Unflatten(1, (2, 2)))",
]
# Each keeps the shape. In PyTorch it is the same tensor, a view of it, or a new one.
RESULTS = [
    *("{}", "self.same({})", "self.drop({})", "{}.contiguous()", "{}.flatten(2)", "{}[:]"),
    *("{}.view(-1, 2, 2)", "{}.transpose(1, 2)", "{}.detach()", "{}.chunk(1, 1)[0]"),
    *("{}.clone()", "{} + {}", "torch.cat([{}], 1)", "F.pad({}, (0, 0))"),
    *("self.relu({})", "self.chain({})", "self.flat({})", "F.elu({}, inplace=True)"),
    *("{}.tanh_()", "{}.add_(1)", "{}.clamp_(max=0.5)"),
]
WRITES = ["{} += {} * 2", "{} *= 3", "{} -= 1", "{}[:, :1].mul_(2)"]
NAMES = st.sampled_from("abc")
LINES = st.builds(
    str.format,
    st.sampled_from([*(f"{{}} = {result}" for result in RESULTS), *WRITES * 2]),
    *[NAMES] * 3,
)
X = np.random.default_rng(0).standard_normal((3, 2, 2), np.float32)


def written(lines):
    return porting.source(["a = b = x * 2", "c = x - 1", *lines], MEMBERS)


@settings(max_examples=5 * settings.default.max_examples)
@given(lines=st.lists(LINES, min_size=2, max_size=5), last=NAMES)
def test_any_mix_of_views_and_writes(torch, tmp_path_factory, lines, last):
    text = written([*lines, f"return {last} * 1"])
    model = porting.module(text)
    try:
        y = model(X)
    except cnn.TraceError as error:
        assert re.search(r"changed in place.*line \d+", str(error), re.DOTALL)
        return
    try:
        expected = porting.classes(text, torch)["Net"]().eval()(torch.tensor(X))
    except RuntimeError as error:  # strides are PyTorch's own affair
        assert "stride" in str(error)
        return
    assert_close(y, expected, floor=1)
    model.save(path := tmp_path_factory.getbasetemp() / "in_place.safetensors")
    assert_close(cnn.load(path)(X), expected, floor=1)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a += c", 3 * X - 1),
        ("c = self.relu(a)", np.maximum(2 * X, 0)),
        ("self.same(a).mul_(3)", 6 * X),
        ("a.clone().mul_(3)", 2 * X),
    ],
    ids=["+=", "layer", "identity", "clone"],
)
def test_another_name_for_a_tensor_sees_the_write(line, expected):
    x = X.copy()
    assert_close(porting.module(written([line, "x += 1", "return b"]))(x), expected)
    assert (x == X).all()


def test_a_view_of_what_was_overwritten_is_refused_at_its_line():
    text = written(["c = a.view(-1, 4)", "a += 1", "c = c * 2", "return c"])
    line = text.splitlines().index("        c = c * 2") + 1
    with pytest.raises(cnn.TraceError, match=rf"(?s)changed in place.*line {line}$"):
        porting.module(text)(X)
