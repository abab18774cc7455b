"""The benchmark harness's own logic. Nothing here needs a peer or depends on a time."""

import os
import time
from functools import partial

import numpy as np
import pytest

from benchmarks import report, sweep, timing
from benchmarks.__main__ import parse
from benchmarks.contenders import Case, with_cnn
from benchmarks.networks import NETWORKS
from benchmarks.race import torch_recipe
from cnn.app import config


def test_step_flops_leave_out_the_first_layers_input_gradient():
    conv, linear = 2 * 26 * 26 * 8 * 9, 2 * 13 * 13 * 8 * 10
    assert NETWORKS["minimal"].step_flops() == 2 * conv + 3 * linear


@pytest.mark.parametrize("name", NETWORKS)
def test_cnn_builds_the_described_network(name):
    network = NETWORKS[name]
    model = with_cnn.build(network)
    assert model.output_shape(network.input_shape) == network.shape == (10,)
    np.testing.assert_equal(model.state_dict(), network.state_dict())


def test_channels_last_changes_only_the_strides():
    plain, last = (Case("infer", NETWORKS["vgg"], 2, flag).x() for flag in (False, True))
    np.testing.assert_array_equal(plain, last)
    assert last.strides[1] == last.itemsize == plain.strides[3]


@pytest.mark.parametrize("wrong", [[1.0, 2.01], [1.0, np.nan], [[1.0, 2.0]]])
def test_answers_that_differ_stop_the_run(wrong):
    right = np.array([1.0, 2.0])
    timing.check_agreement({"cnn": [right + 1e-5], "torch": [right]})
    with pytest.raises(RuntimeError, match="cnn"):
        timing.check_agreement({"cnn": [np.array(wrong)], "torch": [right]})


def test_rounds_rotate_and_only_hopeless_peers_sit_out():
    times = {"cnn": [9, 9, 9], "good": [1, 50, 2], "steady": [3, 3, 3], "bad": [7, 7]}
    order = []

    def turn(name):
        return lambda: order.append(name[0]) or times[name].pop(0)

    medians = timing.alternate({name: turn(name) for name in times}, 3, ["good", "steady", "bad"])
    assert medians == {"cnn": 9, "good": 2, "steady": 3, "bad": 7}
    assert "".join(order) == "cgsb" + "gsbc" + "scg"


def test_a_worker_starts_under_its_own_environment():
    before = dict(os.environ)
    with timing.Arena(threads=2, rounds=1, SETTING="on") as arena:
        read = arena.worker("cnn-1").submit
        assert [read(os.getenv, key).result() for key in ("OMP_NUM_THREADS", "SETTING")] == [
            "1",
            "on",
        ]
    assert dict(os.environ) == before


def test_a_contender_that_hangs_is_named_and_replaced():
    with timing.Arena(threads=2, rounds=1) as arena:
        before = arena.gather({"cnn": os.getpid}, 300)
        with pytest.raises(timing.HungError, match="cnn gave no answer"):
            arena.gather({"cnn": partial(time.sleep, 600)}, 0.1)
        assert arena.gather({"cnn": os.getpid}, 300) != before


def test_bfloat16_has_its_own_tolerance_and_is_never_the_reference():
    right = np.array([1.0, 2.0])
    timing.check_agreement({"cnn": [right], "torch": [right], "openvino-bf16": [right + 0.02]})
    with pytest.raises(RuntimeError, match="cnn-bf16 and torch differ"):
        timing.check_agreement({"torch": [right], "cnn-bf16": [right + 0.5]})


def test_the_ratio_is_to_the_fastest_peer():
    row = report.against_peers({"cnn": 2.0, "torch": 9.0, "jax": 3.0})
    assert (row["ratio"], row["fastest peer"]) == (1.5, "jax")


def test_pieces_make_whole_tables_and_every_loss_is_listed(tmp_path):
    results, page = tmp_path / "results.jsonl", tmp_path / "page.md"
    pieces = [("old", "c", 9), ("new", "a", 9), ("new", "b", 2), ("new", "a", 0.999)]
    for cpu, network, peer in pieces:
        row = {"network": network, **report.against_peers({"cnn": 1.0, "jax": peer})}
        report.append(results, {"CPU": cpu}, report.Table("train", "Step (ms)", [row]))
    machine, tables = report.load(results)
    assert [(row["network"], row["ratio"]) for row in tables[0].rows] == [("a", 0.999), ("b", 2)]

    page.write_text("# Title\n\n## Method\n\nText\n\n## new\n\nstale\n\n## other\n\nCPU: kept\n")
    report.publish(page, machine, tables)
    text = page.read_text()
    assert ("Text" in text, "kept" in text, "stale" in text) == (True, True, False)
    assert "| Step  | a    | 0.99× | jax          |" in text
    assert text.index("Text") < text.index("0.99×") < text.index("kept")
    report.publish(page, machine, tables)
    assert page.read_text() == text


@pytest.mark.parametrize("kind", [*dict.fromkeys(sweep.KINDS), "network"])
def test_sweep_draws_repeat_and_are_bounded_and_possible(kind):
    for seed in map(str, range(10)):
        text, case = sweep.draw(kind, seed)
        assert text == sweep.draw(kind, seed)[0]
        network = case.network
        assert case.batch * network.flops() <= sweep.MAX_FLOPS
        if case.task != "loss":
            assert with_cnn.build(network).output_shape(network.input_shape) == network.shape


def test_the_pytorch_recipe_follows_the_preset():
    preset = config.parse(
        "model: [Flatten, Linear: {out_features: classes, init: torch}]\n"
        "optimizer: {SGD: {lr: 0.5}}\nschedule: {Step: {step_size: 1}}\n"
        "augment: [Shift: {pixels: 2}]\nepochs: 2\nbatch_size: 20000\nvalidation: 0.5"
    )
    recipe = torch_recipe(preset)
    assert recipe["layers"] == [("Flatten", {}), ("LazyLinear", {"out_features": 10})]
    assert (recipe["shift"], recipe["rates"]) == (2, [[0.5, 0.5], [0.25, 0.25]])


def test_the_command_line():
    assert parse([]).suites == ["train", "infer"]
    options = parse(["race", "accuracy", "quick", "mlp", "--seeds", "10"])
    assert (options.suites, options.presets) == (["race", "accuracy"], ["quick", "mlp"])
    with pytest.raises(SystemExit):
        parse(["trian"])
