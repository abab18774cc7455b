import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support import reference
from support.checks import SPLITS, assert_close, split
from support.sizes import BATCHES, CHANNELS, any_shape

import cnn
from cnn.training.step import Stepper

REDUCTIONS = st.sampled_from(["mean", "sum"])
POINTWISE = [cnn.MSELoss, cnn.L1Loss, cnn.SmoothL1Loss, cnn.BCELoss, cnn.BCEWithLogitsLoss]
PIXELS = st.sampled_from([(), (), (1,), (5,), (4, 4), (7, 9), (50, 47)])


@st.composite
def classifications(draw):
    rng, classes, pixels = np.random.default_rng(0), draw(CHANNELS), draw(PIXELS)
    batch = min(draw(BATCHES), 2 + 20_000 // (classes * math.prod(pixels)))
    kind = draw(st.sampled_from(["labels", "soft", "log-probabilities"]))
    options = {
        "weight": rng.uniform(0.1, 3, classes) if draw(st.booleans()) else None,
        "ignore_index": -100 if kind == "soft" else draw(st.sampled_from([-100, 0, 255])),
        "reduction": draw(REDUCTIONS),
    }
    output = 3 * rng.standard_normal((batch, classes, *pixels), np.float32)
    if kind == "log-probabilities":
        loss = cnn.NLLLoss(**options)
    else:
        loss = cnn.CrossEntropyLoss(**options, label_smoothing=draw(st.sampled_from([0.1, 0, 1])))
    if kind == "soft":
        return loss, output, rng.random(output.shape) / classes
    labels = rng.integers(classes, size=(batch, *pixels))
    if draw(st.booleans()):
        labels.flat[1::3] = loss.ignore_index
    assume((labels != loss.ignore_index).any())
    return loss, output, labels


@st.composite
def regressions(draw):
    rng, shape = np.random.default_rng(0), (draw(st.integers(1, 9)), *any_shape(draw))
    kind = draw(st.sampled_from(POINTWISE))
    names = {cnn.BCELoss: ["weight"], cnn.BCEWithLogitsLoss: ["weight", "pos_weight"]}.get(kind, [])
    count = shape[1] if len(shape) == 2 else 1
    weights = {name: rng.uniform(0.1, 3, count) for name in names if draw(st.booleans())}
    if kind is cnn.SmoothL1Loss:
        weights["beta"] = draw(st.sampled_from([1, 0, 4.5]))
    low, high = (0.01, 0.99) if kind is cnn.BCELoss else (-9, 9)
    output = rng.uniform(low, high, shape).astype(np.float32)
    return kind(**weights, reduction=draw(REDUCTIONS)), output, rng.random(shape, np.float32)


def in_pytorch(torch, loss, output, target):
    from support import twin

    output = torch.tensor(output, dtype=torch.float64, requires_grad=True)
    target = torch.tensor(target if target.dtype.kind == "i" else target.astype(np.float64))
    value = twin.loss_of(loss)(output, target)
    value.backward()
    return value.item(), output.grad.numpy()


every_family = pytest.mark.parametrize("family", [classifications, regressions])


@pytest.mark.kernels
@every_family
@given(data=st.data(), how=SPLITS)
def test_loss_and_gradient_match_the_reference(family, kernel_set, data, how):
    loss, output, target = data.draw(family())
    with split(*how):
        value, dy = loss(output, target)
    expected, gradient = reference.evaluate(loss, output, target)
    assert type(value) is float and dy.dtype == np.float32
    assert value == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert_close(dy, gradient, floor=0.02 if loss.takes_labels else 0)


@every_family
@given(data=st.data())
def test_the_reference_matches_pytorch(torch, family, data):
    loss, output, target = data.draw(family())
    ours = reference.evaluate(loss, output, target)
    for mine, theirs in zip(ours, in_pytorch(torch, loss, output, target), strict=True):
        np.testing.assert_allclose(mine, theirs, 1e-9, 1e-12)


ENTROPY, SMOOTH = cnn.CrossEntropyLoss(), cnn.CrossEntropyLoss(label_smoothing=0.1)
INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("loss", "output", "target"),
    [
        *(
            (loss, [row, [1, 2, 3]], [label, 0])
            for loss in (ENTROPY, SMOOTH)
            for label in (0, 1)
            for row in (
                [1e4, -1e4, 0],
                [3e38, -3e38, 0],
                [1e30, 1e30, 1e30],
                [-INF, 0, 1],
                [INF, 0, 1],
                [NAN, 0, 1],
                [-INF, -INF, -INF],
            )
        ),
        (ENTROPY, [[1, 2], [3, 4]], [-100, -100]),
        (cnn.CrossEntropyLoss([0, 1]), [[1, 2], [3, 4]], [0, 1]),
        (ENTROPY, np.zeros((0, 3)), []),
        (cnn.CrossEntropyLoss(reduction="sum"), np.zeros((0, 3)), []),
        (cnn.MSELoss(), np.zeros((0, 3)), np.zeros((0, 3))),
        (cnn.MSELoss(), [1e30, -1e30], [0, 1]),
        (cnn.MSELoss(), [INF, NAN, 1], [0, 1, 2]),
        (cnn.BCELoss(), [0, 0, 1, 1], [0, 1, 0, 1]),
        (cnn.BCELoss(), [1e-30, 1e-8], [1, 0]),
        (cnn.BCEWithLogitsLoss(), [1e30, 1e30, -1e30, -1e30, 0], [0, 1, 0, 1, 0.5]),
        (cnn.BCEWithLogitsLoss(pos_weight=3), [100, -100], [0, 1]),
        *((cnn.BCEWithLogitsLoss(), [y], [t]) for y in (INF, -INF, NAN) for t in (0, 1)),
    ],
    ids=str,
)
def test_edge_values_agree_with_pytorch(torch, kernel_set, loss, output, target):
    output = np.float32(output)
    target = np.array(target, int if loss.takes_labels else float)
    value, dy = loss(output, target)
    expected, gradient = in_pytorch(torch, loss, output, target)
    assert_close(value, expected)
    assert_close(dy, gradient)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.uint64, ">i8"])
def test_labels_may_have_any_integer_type_and_stride(dtype):
    logits, labels = np.float32([[1, 2, 4], [3, 1, 0]]), np.array([2, 9, 1, 9], dtype)[::2]
    assert ENTROPY(logits, labels)[0] == ENTROPY(logits, [2, 1])[0]


@pytest.mark.parametrize("loss", [cnn.MSELoss(), cnn.L1Loss(), cnn.BCEWithLogitsLoss()], ids=repr)
@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3, 3)])
def test_uint8_targets_are_taken_at_their_value_unless_they_are_pixels(loss, shape):
    output, mask = np.full(shape, 0.5), np.ones(shape, np.uint8)
    assert loss(output, mask)[0] == loss(output, mask.astype(float))[0]
    expected = 0.2 if len(shape) == 4 else 51.0
    assert loss(output, 51 * mask)[0] == loss(output, expected * mask)[0]


@pytest.mark.parametrize(
    ("loss", "output", "target", "error", "message"),
    [
        (ENTROPY, np.zeros((2, 3)), [0, 3], ValueError, "label 3 is out of range.* 0 to 2"),
        (ENTROPY, np.zeros((2, 3)), [-1, 0], ValueError, "label -1 is out of range"),
        (ENTROPY, np.zeros((2, 3)), [0.0, 1.0], TypeError, "integer type"),
        (ENTROPY, np.zeros((2, 3)), [[0], [1]], ValueError, r"shape \(2,\), not \(2, 1\)"),
        (ENTROPY, np.zeros((2, 3)), [0], ValueError, r"shape \(2,\), not \(1,\)"),
        (ENTROPY, np.zeros((0, 3)), [0], ValueError, "empty batch"),
        (ENTROPY, np.zeros((2, 3, 4)), [0, 1], ValueError, r"\(2, 4\), not \(2,\)"),
        (ENTROPY, np.zeros(2), [0, 1], ValueError, r"\(N, classes, ...\)"),
        (ENTROPY, np.zeros((1, 2, 2)), [[0, 2]], ValueError, "label 2 is out of range"),
        (ENTROPY, np.zeros((2, 3)), np.zeros((2, 4)), ValueError, r"\(2, 3\), not \(2, 4\)"),
        (cnn.NLLLoss(), np.zeros((2, 3)), np.zeros((2, 3)), TypeError, "integer type"),
        (cnn.CrossEntropyLoss([1, 2]), np.zeros((1, 3)), [0], ValueError, "2 entries for 3"),
        (cnn.MSELoss(), np.zeros((2, 1)), np.zeros(2), ValueError, r"\(2, 1\), not \(2,\)"),
        (cnn.MSELoss(), np.zeros(1), ["a"], TypeError, "must be numbers"),
        (cnn.BCELoss(), [[-2.0]], [[1]], ValueError, "use BCEWithLogitsLoss"),
        (cnn.BCELoss(), [[0.5]], [[2]], ValueError, "targets from 0 to 1"),
        (cnn.BCELoss([1, 2]), np.zeros((1, 3)), np.zeros((1, 3)), ValueError, "2 entries"),
    ],
)
def test_bad_input_is_refused(loss, output, target, error, message):
    with pytest.raises(error, match=message):
        loss(output, target)


@pytest.mark.parametrize("loss", [ENTROPY, SMOOTH, cnn.NLLLoss()], ids=repr)
@pytest.mark.parametrize("special", [-INF, INF, NAN, 1e30])
@pytest.mark.parametrize("label", [0, 1])
def test_one_special_value_among_the_pixels(torch, kernel_set, loss, special, label):
    output = np.random.default_rng(0).standard_normal((2, 3, 21), np.float32)
    output[1, 0, 19], labels = special, np.full((2, 21), label)
    for actual, expected in zip(
        loss(output, labels), in_pytorch(torch, loss, output, labels), strict=True
    ):
        assert_close(actual, expected)


@pytest.mark.parametrize("pixels", [(), (5, 7)])
def test_a_step_counts_what_is_right_for_labels_and_probabilities_in_turn(pixels):
    rng = np.random.default_rng(0)
    model = cnn.Sequential(cnn.PReLU(init=1))
    stepper = Stepper(model, cnn.SGD(lr=0), cnn.CrossEntropyLoss())
    x, labels = rng.standard_normal((9, 4, *pixels)), rng.integers(4, size=(9, *pixels))
    one_hot = np.moveaxis(np.eye(4)[labels], -1, 1)
    for targets in labels, one_hot, labels.astype(np.uint8):
        assert stepper(x, targets) == pytest.approx(reference.evaluate(ENTROPY, x, labels)[0])
        assert stepper.correct == np.count_nonzero(x.argmax(axis=1) == labels)
