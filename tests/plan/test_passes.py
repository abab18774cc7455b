"""Formulas and views cost the passes over memory that docs/operators.md says."""

import numpy as np
import pytest
from support import reference
from support.cases import make_case
from support.checks import assert_all_close, passes, split
from support.porting import expression

import cnn
from cnn.core import runtime
from cnn.core.arrays import FLOAT32
from cnn.graph.passes import optimise
from cnn.plan.builder import Plan
from cnn.run.sessions import Inference, Training

SHAPE = (32, 6, 10)


def large_operations(program):
    """The kinds of those that touch a whole image, but for the copies in and out."""
    kinds = (type(op).__name__ for op in program.ops if any(t.size >= 16 * 60 for t in op.tensors))
    return [kind for kind in kinds if kind != "Transfer"]


@pytest.mark.parametrize(
    ("text", "forward", "backward"),
    [
        ("x * F.relu6(x + 3) / 6", ["Pointwise"], ["Pointwise"]),
        ("x * x.mean((2, 3), keepdim=True).sigmoid()", ["Pointwise"] * 2, ["Pointwise"] * 2),
        ("x.tanh().flatten(2).sigmoid()", ["Pointwise"], ["Pointwise"]),
        ("F.max_pool1d(x.flatten(2), 2)", ["MaxPoolForward"], ["PoolBackward"]),
        ("x[:, 3:20].tanh()", ["Pointwise"], ["Pointwise", "Gather"]),
        ("F.pixel_shuffle(x, 2)[:, 1:, ::2]", ["Gather"], ["Gather"]),
        ("F.channel_shuffle(cnn.cat([x[:, 16:], x[:, :16]], 1), 2)", ["Gather"], ["Gather"]),
        ("cnn.cat([x.tanh(), x.relu()], 1)", ["Pointwise"], ["Pointwise"]),
        (
            "x.permute(0, 3, 1, 2).softmax(1).permute(0, 3, 2, 1)",
            ["SoftmaxForward"],
            ["SoftmaxBackward"],
        ),
    ],
)
def test_the_passes_of_an_expression(kernel_set, text, forward, backward):
    model = expression(text)
    assert large_operations(Inference(model.graph(SHAPE), 2).program) == forward
    programs = Training(model.graph(SHAPE, training=True), 2).programs
    assert list(map(large_operations, programs)) == [forward, backward]


def test_what_only_its_own_pass_reads_is_not_stored():
    program = Inference(expression("(x * 2 + 1).tanh().abs()").graph(SHAPE), 1).program
    (op,) = (op for op in program.ops if type(op).__name__ == "Pointwise")
    assert len(op.tensors) == 2


def test_an_unknown_function_is_refused():
    plan = Plan(runtime.kernels_for(), FLOAT32, 1, training=False)
    x = plan.read(plan.value((16,)), 0)
    plan.write(plan.pointwise("sinh", x), 1)
    with pytest.raises(AttributeError, match="SINH"):
        plan.compile(plan.take_steps())
    function, places = np.array([plan.kernels.ACTIVATIONS], np.intp), np.zeros((4, 7), np.intp)
    with pytest.raises(ValueError, match="no pointwise function"):
        plan.kernels.Pointwise(function, np.zeros((1, 2), FLOAT32), (x,) * 4, places, x, 0, 0, 1)


@pytest.mark.parametrize("how", [("as shipped", 1), ("shared out", 3)], ids=str)
def test_a_batch_norm_is_done_as_a_concatenation_is_gathered(kernel_set, how):
    model = expression("F.relu(self.norm(cnn.cat([x, x[:, :5]], 1)))", norm="nn.BatchNorm2d(37)")
    model, x, dy = make_case(model, (3, *SHAPE))
    assert large_operations(Inference(model.graph(SHAPE), 2).program) == ["Gather"]
    expected = reference.passes(model, x, dy)
    with split(*how):
        assert_all_close(passes(model, x, dy), expected)


@pytest.mark.parametrize(
    "stack",
    ["x.reshape(-1, 2, 16, 6, 10)", "cnn.stack([x[:, :16], x[:, 16:].tanh()], 1)"],
)
@pytest.mark.parametrize(
    "weighed", ["s", "s * s.mean((3, 4), keepdim=True).softmax(1)", "(2 * s).sigmoid() * s[:, :1]"]
)
def test_a_short_stack_that_is_added_up_keeps_its_channels_in_the_lanes(stack, weighed):
    model, x, dy = make_case(expression(f"(lambda s: {weighed})({stack}).sum(1)"), (3, *SHAPE))
    assert_all_close(passes(model, x, dy), reference.passes(model, x, dy))
    sums = [node for node in optimise(model.graph(SHAPE)).nodes if node.op in ("sum", "mul")]
    assert all(node.op == "mul" and node.shape == (16, 6, 10) for node in sums)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MaxPool2d", {"kernel_size": 5, "stride": 1, "padding": 2}),
        ("MaxPool2d", {"kernel_size": (7, 4), "stride": (2, 3), "padding": 1, "ceil_mode": True}),
        ("MaxPool2d", {"kernel_size": 5, "stride": 1, "padding": 2, "dilation": (2, 3)}),
        ("AvgPool2d", {"kernel_size": 7, "stride": 2, "padding": 3, "ceil_mode": True}),
        ("AvgPool2d", {"kernel_size": 5, "stride": 1, "padding": 2, "count_include_pad": False}),
    ],
)
def test_a_pool_of_large_windows_goes_along_each_axis_in_turn(torch, kernel_set, name, options):
    """With many ties, and a NaN."""
    layer, x, dy = make_case(getattr(cnn, name)(**options), (2, 5, 16, 13))
    x = x.round()
    x[0, 0, 5, 6] = np.nan
    assert len(optimise(layer.graph(x.shape[1:])).nodes) == 3
    y = getattr(torch.nn, name)(**options)(tensor := torch.tensor(x, requires_grad=True))
    y.backward(torch.tensor(dy))
    expected = {"inference": y.detach(), "y": y.detach(), "dx": tensor.grad}
    assert_all_close(passes(layer, x, dy), expected)
