"""`--init`, and the pretrained network that large photos get by default."""

import json

import numpy as np
import pytest
from PIL import Image
from support.datafiles import write_image
from support.training import command, digits, refusal

import cnn
from cnn.app import config, finetuning, runs
from cnn.app.job import Job
from cnn.data.rule import InputRule
from cnn.plan.precision import precision_used
from cnn.training.team import Team
from examples import toy_data

SMALLEST = "mobilenetv3_small_100"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    toy_data.class_folders(root / "train", 24, (100, 80))
    toy_data.class_folders(root / "test", 12, (100, 80), seed=1)
    return root


def job_for(data, **options):
    return Job.prepare(None, None, {"data": str(data), **options})


def test_only_large_photos_get_a_pretrained_network(photos):
    job = job_for(photos)
    assert (job.config.init, job.problem.input_shape) == ("mobilenetv3_large_100", (3, 224, 224))
    assert job_for(photos, image_size=64).config.init is None
    assert Job.prepare("photos", None, {"data": str(photos)}).config.init is None


def test_with_no_network_the_message_offers_training_from_scratch(photos, monkeypatch):
    def offline(name):
        raise OSError(f"{name} could not be downloaded")

    monkeypatch.setattr("cnn.models.pretrained.pretrained", offline)
    assert "--preset photos" in refusal("train", "--data", photos)


def test_the_head_is_fitted_alone_and_then_the_later_layers_learn(photos):
    job = job_for(photos, init=SMALLEST, image_size=96, epochs=1)
    before, loop = job.model.state_dict(), job.make_loop(Team(), progress=False)

    def changed():
        return {k for k, v in job.model.state_dict().items() if not np.array_equal(v, before[k])}

    runs.begin(job, loop, None)
    assert changed() == {"classifier.weight", "classifier.bias"}
    assert job.evaluate(Team()).accuracy > 0.6
    loop.run()
    assert {"conv_head.weight", "blocks.4.0.bn1.weight"} <= changed()
    assert not any("running" in key or "conv_stem" in key for key in changed())


def test_the_head_is_fitted_alike_whatever_the_size_of_the_features(tmp_path):
    def scores(size):
        layers = cnn.Flatten(), cnn.Linear(784, 400, bias=False), cnn.ReLU(), cnn.Linear(400, 3)
        model = cnn.Sequential(*layers, input_shape=(1, 28, 28))
        model[1].weight = size * np.random.default_rng(0).normal(0, 0.05, (400, 784))
        model.save(path := tmp_path / f"{size}.safetensors")
        job = job_for("mnist", init=str(path))
        runs.begin(job, job.make_loop(Team(), progress=False), None)
        return job.model(job.data.test.images[:200])

    small, large = scores(1), scores(16)
    assert np.abs(small - large).mean() < 0.1 * np.abs(large).mean()


def test_a_fine_tuned_run_repeats_reports_and_tunes_again(photos, tmp_path):
    first, second, third = (tmp_path / name for name in "abc")
    options = ["--init", SMALLEST, "--image-size", 96, "--epochs", 1]
    command("train", "--data", photos / "train", *options, "--out", first)
    command("train", "--config", first / "config.yaml", "--out", second)
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
    model = cnn.train_on(photos, init=first, epochs=1, lr=0, out=third)
    np.testing.assert_equal(model.state_dict(), cnn.load(first).state_dict())
    pytest.importorskip("matplotlib")
    command("report", first)
    assert "Validation accuracy" in (first / "report.html").read_text()


def test_a_pretrained_network_learns_numbers_in_the_users_units(tmp_path):
    toy_data.table_of_sizes(tmp_path, 60, (96, 96))
    model = cnn.train_on(tmp_path, target="width", init=SMALLEST, image_size=96, epochs=6)
    widths = np.loadtxt(tmp_path / "labels.csv", delimiter=",", skiprows=1, usecols=2)
    predicted = model.predict([tmp_path / f"{number}.png" for number in range(60)]).ravel()
    assert np.abs(predicted - widths).mean() < widths.std() / 2


@pytest.mark.parametrize("one", [np.uint8(1), np.float32(1), np.uint16(257)])
def test_small_grey_arrays_are_enlarged_for_a_pretrained_network(tmp_path, one):
    images, labels = digits(40)
    np.savez(tmp_path / "data.npz", x=images * one, y=labels)
    problem = job_for(tmp_path / "data.npz", init=SMALLEST).problem
    assert problem.input_shape == (3, 112, 112)
    assert problem.rule.input_range == pytest.approx((0, 1))


def test_a_picture_rule_with_no_shape_keeps_the_networks(photos):
    job = job_for(photos, init=SMALLEST, picture="crop")
    assert (job.problem.rule.picture.mode, job.problem.input_shape) == ("crop", (3, 224, 224))


def test_an_array_of_another_size_is_answered_as_its_picture_is():
    model, pixels = cnn.pretrained(SMALLEST), digits(1)[0][0, 0]
    picture = Image.fromarray(pixels).convert("RGB").resize((400, 300))
    np.testing.assert_allclose(
        model.predict_proba(np.asarray(picture)), model.predict_proba(picture), atol=1e-3
    )


@pytest.mark.parametrize("ends", [(0.0, 1.0), (-2.0, 3.0)])
def test_deep_files_keep_their_levels_for_a_network_of_8_bit_ones(tmp_path, ends):
    saved = cnn.Sequential(cnn.Flatten(), cnn.Linear(784, 2), input_shape=(1, 28, 28))
    span = 255 / (ends[1] - ends[0])
    saved.input_rule = InputRule(
        (1, 28, 28), values="pixels", bounds=(0, 255), white=(255,),
        offset=(-ends[0] * span,), scale=(span,),
    )  # fmt: skip
    saved.save(path := tmp_path / "saved.safetensors")
    for index, image in enumerate(digits(20)[0] * np.uint16(16)):
        write_image(tmp_path / "set" / "ab"[index % 2] / f"{index}.png", image[0])
    job = job_for(tmp_path / "set", init=str(path))
    inputs = job.problem.rule.apply(job.data.train.images)
    assert len(np.unique(inputs)) > 200
    assert (inputs.min(), inputs.max()) == pytest.approx(ends, abs=0.03)


@pytest.mark.parametrize("last", [cnn.Softmax, cnn.LogSoftmax])
def test_an_onnx_file_with_no_batch_norm_is_tuned_gently(photos, tmp_path, last):
    pytest.importorskip("onnx")
    network = cnn.Sequential(
        cnn.Conv2d(3, 64, 9, stride=8, init="torch"), cnn.ReLU(),
        cnn.Conv2d(64, 9, 3, init="torch"), cnn.AdaptiveAvgPool2d(1), cnn.Flatten(), last(1),
        input_shape=(3, 72, 72), seed=0,
    )  # fmt: skip
    cnn.onnx.export(network, path := tmp_path / "network.onnx")
    command("train", "--data", photos, "--init", path, "--epochs", 1, "--out", tmp_path / "run")
    rate = config.read(tmp_path / "run/config.yaml").make_optimizer().lr
    assert rate < config.preset("finetune").make_optimizer().lr / 2
    model = cnn.load(tmp_path / "run")
    assert model.classes == list(toy_data.SHAPES)
    assert not any("softmax" in node.op for node in model.graph().nodes)  # the loss applies its own


def test_a_log_softmax_stays_under_a_new_head_if_the_loss_needs_it(photos, tmp_path):
    network = cnn.Sequential(
        cnn.Conv2d(3, 9, 9, stride=8), cnn.AdaptiveAvgPool2d(1), cnn.Flatten(), cnn.LogSoftmax(1),
        input_shape=(3, 72, 72), seed=0,
    )  # fmt: skip
    network.save(path := tmp_path / "network.safetensors")
    (recipe := tmp_path / "recipe.yaml").write_text("loss: NLLLoss\nepochs: 1\n")
    command("train", "--data", photos, "--config", recipe, "--init", path, "--out", tmp_path / "a")
    outputs = cnn.load(tmp_path / "a")(np.ones((2, 3, 72, 72), np.float32))
    assert outputs.shape == (2, len(toy_data.SHAPES))
    np.testing.assert_allclose(np.exp(outputs).sum(axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(("small_layers", "factor"), [(0, 1), (3, 0.1)])
def test_a_few_layers_of_small_weights_lower_the_rate(small_layers, factor):
    model = cnn.Sequential(*(cnn.Linear(4, 4) for _ in range(10)), input_shape=(4,))
    for index, layer in enumerate(model):
        layer.weight = np.full((4, 4), 0.015 if index < small_layers else 0.3)
    assert finetuning.rate_factor(model) == pytest.approx(factor)


def test_a_classifier_is_refused_for_masks(tmp_path):
    toy_data.images_and_masks(tmp_path, 4)
    assert "--preset masks" in refusal("train", "--data", tmp_path, "--init", SMALLEST)


@pytest.mark.parametrize(("share", "frozen"), [(0, 0), (0.5, 1), (1, 2)])
def test_freeze_is_a_share_of_the_weighted_layers(share, frozen):
    model = cnn.Sequential(*(cnn.Linear(2, 2) for _ in range(3)), input_shape=(2,))
    finetuning.freeze(model, config.Config(freeze=share))
    assert [layer.frozen for layer in model] == [True] * frozen + [False] * (3 - frozen)


@pytest.mark.parametrize("asked", ["bfloat16", "auto"])
def test_a_run_records_the_precision_that_it_used(asked, photos, tmp_path):
    options = ["--image-size", 16, "--epochs", 1, "--precision", asked]
    command("train", "--data", photos, *options, "--out", tmp_path)
    used = json.loads((tmp_path / "metrics.json").read_text())["precision"]
    assert used == precision_used(asked) and used in ("float32", "bfloat16")
    assert config.read(tmp_path / "config.yaml").precision == asked
    assert cnn.load(tmp_path).precision == {"auto": "float32"}.get(asked, asked)


def test_auto_changes_the_steps_only_where_bfloat16_is_faster(photos):
    def trained(precision):
        options = {"preset": "photos", "image_size": 32, "epochs": 1, "progress": False}
        return cnn.train_on(photos, precision=precision, **options).state_dict()

    auto, used = trained("auto"), precision_used("auto")
    differs = any(not np.array_equal(auto[key], w) for key, w in trained("float32").items())
    assert differs == (used == "bfloat16")


@pytest.mark.parametrize("own", [False, True])
def test_an_imagenet_network_from_elsewhere_sees_normalised_pixels(photos, tmp_path, own, capsys):
    onnx = pytest.importorskip("onnx")
    mean, std = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])
    network = cnn.Sequential(
        *[cnn.Normalize(mean, std)] * own, cnn.Conv2d(3, 4, 9, stride=8), cnn.Flatten(),
        cnn.Linear(None, 1000), input_shape=(3, 72, 72),
    )  # fmt: skip
    cnn.onnx.export(network, path := tmp_path / "network.onnx")
    del (foreign := onnx.load(path)).metadata_props[:]
    onnx.save(foreign, path)
    rule = cnn.train_on(photos, init=path, epochs=1).input_rule
    white = rule.prepare(np.full((1, 3, 72, 72), 255, np.uint8))[0, :, 0, 0]
    np.testing.assert_allclose(white, 255 if own else (1 - mean) / std, rtol=1e-5)
    write_image(page := tmp_path / "white.png", np.full((72, 72), 255, np.uint8))
    command("predict", path, page, "--json")
    scores = network(np.ones((1, 3, 72, 72)) * (1 if own else white[:, None, None]))
    chance = 1 / np.exp(scores - scores.max()).sum()
    assert json.loads(capsys.readouterr().out)["probability"] == pytest.approx(chance, rel=0.01)
