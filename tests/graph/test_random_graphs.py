"""What must hold for any graph."""

import copy
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import porting, reference
from support.cases import randomise
from support.checks import SPLITS, as_tuple, assert_close, assert_same_bits, named, passes, split
from support.graphs import PROGRAMS, Program

import cnn
from cnn.graph import passes as graph_passes
from cnn.run.sessions import Training

more = settings(max_examples=2 * settings.default.max_examples)


class Case(NamedTuple):
    program: Program
    batch: int

    def make(self, grown=0):
        """The model, its inputs, and a gradient for its outputs. Images may be `grown` larger."""
        program, rng = self.program, np.random.default_rng(0)
        model = porting.module(program.text, seed=0)
        model.build(
            program.input_shapes[0] if len(program.input_shapes) == 1 else program.input_shapes
        )
        randomise(model, rng)
        for name in program.frozen:
            getattr(model, name).frozen = True
        shapes = [
            (channels, *(n + grown for n in sides)) for channels, *sides in program.input_shapes
        ]
        x, dy = (
            tuple(rng.standard_normal((self.batch, *shape), np.float32) for shape in group)
            for group in (shapes, program.output_shapes)
        )
        return model, x, dy if len(dy) > 1 else dy[0]


CASES = st.builds(Case, PROGRAMS, st.sampled_from([2, 3, 5, 17]))


def assert_agree(actual, expected, tolerance, dy):
    """Each array on its own scale. A gradient may cancel to nothing, so dy's norm is a floor."""
    assert actual.keys() == expected.keys()
    norm = max(np.linalg.norm(one) for one in as_tuple(dy))
    for key in expected:
        assert_close(actual[key], expected[key], tolerance, norm if key[0] == "m" else 1, key)


@more
@given(case=CASES)
def test_the_trace_is_what_pytorch_runs(torch, case):
    from support import twin

    model, x, dy = case.make()
    shapes = [node.shape for node in model.graph().outputs]
    assert shapes == case.program.output_shapes
    module = twin.module_of(model)
    assert_agree(reference.passes(model, x, dy), twin.passes(model, x, dy, module), 1e-6, dy)
    model.forward(*x)
    assert_agree(model.state_dict(), module.state_dict(), 1e-4, 1)


@pytest.mark.kernels
@more
@given(case=CASES, how=SPLITS)
def test_outputs_and_gradients_match_the_reference(kernel_set, case, how):
    model, x, dy = case.make()
    expected = reference.passes(model, x, dy)
    with split(*how):
        assert_agree(passes(model, x, dy), expected, 1e-4, dy)


@pytest.mark.kernels
@more
@given(case=CASES, how=SPLITS)
def test_gradients_in_float64(case, how):
    model, x, dy = case.make()
    y, backward = reference.run(model, x)
    dx, grads = backward(dy)
    with split(*how):
        cnn.check_gradients(model, x if len(x) > 1 else x[0], tolerance=1e-5, entries=0)
        graph = model.graph(training=True)
        for parameter in graph.parameters():
            parameter.widen()
        session = Training(graph, case.batch, np.dtype(np.float64))
        actual = named(y=tuple(session.forward(x)), dx=tuple(session.backward(as_tuple(dy))))
    assert_agree(actual | model.grads, named(y=as_tuple(y), dx=as_tuple(dx)) | grads, 1e-10, dy)


@given(case=CASES, how=SPLITS)
def test_fused_equals_unfused(case, how):
    model, x, dy = case.make()
    plain = copy.deepcopy(model)
    with split(*how), pytest.MonkeyPatch.context() as patch:
        fused = passes(model, x, dy) | model.state_dict()
        patch.setattr(graph_passes, "FUSIONS", [])
        assert_agree(fused, passes(plain, x, dy) | plain.state_dict(), 1e-4, dy)


@given(case=CASES, how=SPLITS)
def test_the_thread_count_changes_no_bit(kernel_set, case, how):
    model, x, dy = case.make()
    other = copy.deepcopy(model)
    with split(how[0], 1):
        serial = passes(other, x, dy) | other.state_dict()
    with split(how[0], max(how[1], 2)):
        assert_same_bits(passes(model, x, dy) | model.state_dict(), serial)


@given(case=CASES, how=SPLITS)
def test_a_compiled_step_equals_a_step_by_hand(case, how):
    model, x, targets = case.make()
    by_hand, loss = copy.deepcopy(model), cnn.MSELoss()
    losses, dy = zip(*map(loss, as_tuple(by_hand.forward(*x)), as_tuple(targets)), strict=True)
    by_hand.backward(dy if len(dy) > 1 else dy[0])
    assume(by_hand.grads)
    cnn.SGD(lr=1).step(by_hand)
    with split(*how):
        actual = cnn.Trainer(model, cnn.SGD(lr=1), loss).step(x if len(x) > 1 else x[0], targets)
    assert actual == pytest.approx(sum(losses), rel=1e-4)
    assert_agree(model.state_dict(), by_hand.state_dict(), 1e-4, dy)


@more
@given(case=CASES)
def test_a_file_holds_the_graph_for_every_image_size(tmp_path_factory, case):
    model, x, dy = case.make()
    model.save(path := tmp_path_factory.getbasetemp() / "graph.safetensors")
    loaded = cnn.load(path)
    loaded.load_random_state(model.random_state())
    assert_same_bits(passes(loaded, x, dy), passes(model, x, dy))
    assert_same_bits(loaded.state_dict(), model.state_dict())
    _, larger, _ = case.make(grown=2)
    try:
        expected = named(y=model(*larger))
    except ValueError:
        with pytest.raises(ValueError):
            loaded(*larger)
    else:
        assert_same_bits(named(y=loaded(*larger)), expected)
