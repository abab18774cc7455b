"""Any run of rearrangements, however it composes, moves each value to where NumPy does."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reference
from support.cases import make_case
from support.checks import SPLITS, assert_all_close, channels_last, passes, split
from support.porting import module, source

SIZES = st.sampled_from([1, 2, 3, 4, 6, 16, 18, 32, 35])


def factors(draw, size):
    sizes = []
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= sizes[-1]
    return (*sizes, size)


def step(draw, shape):
    """An expression of x, and the shape that it gives."""
    axis = draw(st.integers(0, len(shape) - 1))
    size, before = shape[axis], ":, " * (axis + 1)
    match draw(st.sampled_from(["reshape", "permute", "slice", "cat", "pad", "copy", "tanh"])):
        case "reshape":
            shape = factors(draw, math.prod(shape))
            return f"x.reshape(x.shape[0], *{shape})", shape
        case "permute":
            axes = draw(st.permutations(range(len(shape))))
            return f"x.permute(0, *{[a + 1 for a in axes]})", tuple(shape[a] for a in axes)
        case "slice":
            start, stride = draw(st.integers(0, size - 1)), draw(st.integers(1, 3))
            text, size = f"x[{before}{start}::{stride}]", len(range(start, size, stride))
        case "cat":
            other = draw(st.sampled_from(["x", "x.relu()"]))
            text, size = f"cnn.cat([{other}, x[{before}:1], x], {axis + 1})", 2 * size + 1
        case "pad":
            sides = (0, 0) * (len(shape) - 1 - axis) + (draw(st.sampled_from([0, 1, 16])), 2)
            text, size = f"F.pad(x, {sides}, value={draw(st.integers(0, 1))})", size + sum(sides)
        case "copy" if len(shape) == 3 and axis:
            mode = draw(st.sampled_from(["replicate", "circular"]))
            sides = (0, 0, 1, 1) if axis == 1 else (1, 1, 0, 0)
            text, size = f"F.pad(x, {sides}, {mode!r})", size + 2
        case _:
            text = "x.tanh()"
    return text, (*shape[:axis], size, *shape[axis + 1 :])


@pytest.mark.kernels
@settings(max_examples=2 * settings().max_examples)
@given(data=st.data(), how=SPLITS, arrange=st.sampled_from([np.asarray, channels_last]))
def test_a_run_of_rearrangements_matches_the_reference(kernel_set, data, how, arrange):
    first = shape = tuple(data.draw(st.lists(SIZES, min_size=1, max_size=3)))
    lines = []
    while len(lines) < data.draw(st.integers(1, 6)) and (not lines or math.prod(shape) < 5000):
        text, shape = step(data.draw, shape)
        lines.append(f"x = {text}")
    model, x, dy = make_case(module(source([*lines, "return x"], [])), (2, *first))
    with split(*how):
        actual = passes(model, arrange(x), arrange(dy))
    assert_all_close(actual, reference.passes(model, x, dy), floor=1)
