"""Which samples judge a run, by which measure, and which epoch is kept."""

import numpy as np
import pytest
from sklearn import metrics
from support.training import assert_same_weights, digits, fitted, small_model

import cnn
from cnn.training.problem import Problem

RNG = np.random.default_rng(0)


def test_copies_stay_on_one_side_of_the_split():
    images = RNG.integers(0, 256, (120, 1, 8, 8), np.uint8).repeat(3, axis=0)
    labels = (np.arange(120) % 2).repeat(3)
    model = cnn.Sequential(cnn.Flatten(), cnn.Linear(None, 2))
    problem = Problem(model, None, images, labels, validation=0.1)
    training, held = problem.training.rows, problem.validation.rows
    assert len(held) == 36 and not {*(training // 3)} & {*(held // 3)}
    assert np.bincount(labels[held]).tolist() == [18, 18]


def test_copies_in_the_users_own_validation_data_are_reported(capsys):
    fitted(small_model(), *digits(40), validation=digits(20, 37), epochs=1, progress=True)
    assert "3 of the validation images are copies of training images" in capsys.readouterr().err


def test_balanced_draws_find_a_rare_class():
    images, labels = digits(21_000)
    rows = np.r_[np.flatnonzero(labels == 4)[:2000], np.flatnonzero(labels == 9)[:15]]
    new_images, new_labels = digits(5000, 50_000)
    options = {"augment": [cnn.Affine(10, 0.1, pixels=1.5)], "epochs": 4, "batch_size": 64}
    found = []
    for balance in (False, True):
        model = small_model(outputs=2)
        fitted(model, images[rows], labels[rows], lr=0.003, balance=balance, **options)
        found.append(np.mean(model.predict(new_images[new_labels == 9]) == 9))
    assert found[0] < 0.5 and found[1] > 0.8


def scripted(biases, labels, **options):
    """A run whose model, after each epoch, calls every sample above a threshold class 1."""
    x = np.linspace(0, 1, len(labels), dtype=np.float32)[:, None]
    model = cnn.Sequential(cnn.Linear(1, 2))

    def move(trainer=None, history=None):
        bias = biases[(history.epochs if history else 0) % len(biases)]
        model.load_state_dict({"0.weight": [[0.0], [9.0]], "0.bias": [0, -9.0 * bias]})

    move()
    options |= {"validation": (x, labels), "callbacks": [move], "epochs": len(biases), "lr": 0}
    return fitted(model, x, labels, **options).history


def test_uneven_classes_are_judged_by_balanced_accuracy():
    labels = (np.arange(400) >= 380).astype(int)
    history = scripted([0.85, 1.1], labels)
    assert history.validation_accuracy[0] < history.validation_accuracy[1]
    expected = metrics.balanced_accuracy_score(labels, np.linspace(0, 1, 400) > 0.85)
    assert history.validation["balanced_accuracy"] == pytest.approx([expected, 0.5])
    assert history.best_epoch == 1
    assert scripted([0.85, 1.1], labels, monitor="accuracy").best_epoch == 2
    assert scripted([0.99, 0.9], (np.arange(400) >= 398).astype(int)).best_epoch == 2  # too rare


@pytest.mark.parametrize(
    ("count", "last", "kept"), [(30, 0.54, 2), (30, 0.8, 1), (1000, 0.51, 1), (1000, 0.5, 1)]
)
def test_a_few_samples_overrule_the_last_epoch_only_beyond_their_noise(count, last, kept):
    assert scripted([0.5, last], np.arange(count) * 2 // count).best_epoch == kept


def test_users_metrics_are_recorded_and_can_choose_the_epoch():
    def auc(true, predicted, probabilities):
        return metrics.roc_auc_score(true, probabilities[:, 1])

    labels, thresholds = np.arange(30) // 15, [0.2, 0.5, 0.8]
    options = {"metrics": [metrics.recall_score, auc]}
    history = scripted(thresholds, labels, monitor="-recall_score", **options)
    assert history.validation["recall_score"] == [1, 1, 0.4] and history.best_epoch == 3
    assert history.validation["auc"] == [1, 1, 1]
    assert scripted(thresholds, labels, monitor="loss").best_epoch == 2
    with pytest.raises(ValueError, match="one of accuracy, balanced_accuracy, loss, recall_score"):
        scripted(thresholds, labels, monitor="recal", **options)


def test_ctrl_c_keeps_the_history_and_it_can_be_plotted(tmp_path):
    def interrupt(trainer, history):
        if history.epochs == 2:
            raise KeyboardInterrupt

    trainer = cnn.Trainer(small_model(), cnn.SGD(lr=0.05))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(*digits(64), epochs=9, validation=0.2, callbacks=[interrupt], augment=None)
    pytest.importorskip("matplotlib").use("agg")
    axes = {one.get_title(): one for one in trainer.history.plot(tmp_path / "run.png").axes}
    assert list(axes["Loss"].lines[1].get_ydata()) == trainer.history.validation_loss
    assert len(trainer.history.loss) == 2 and (tmp_path / "run.png").stat().st_size > 1000


class Counted(cnn.Layer):
    samples = 0

    def compute(self, x):
        Counted.samples += len(x)
        return x

    def gradient(self, x, dy):
        return dy


@pytest.mark.parametrize("thawed", [False, True])
def test_a_frozen_bodys_features_are_computed_once(thawed):
    def thaw(trainer, history):
        if thawed and history.epochs == 3:
            trainer.model.frozen = False

    runs = []
    for augment in ([lambda images, rng: images], None):
        model, Counted.samples = small_model(cnn.BatchNorm2d(4), Counted()), 0
        model[:2].frozen = True
        options = {"epochs": 4, "validation": 0.2, "callbacks": [thaw], "augment": augment}
        trainer = cnn.Trainer(model, cnn.SGD(lr=0.02, momentum=0.9))
        runs.append((trainer.fit(*digits(100), progress=False, **options), model.state_dict()))
    assert Counted.samples == 100 if not thawed else Counted.samples < 400
    np.testing.assert_allclose(runs[0][0].validation_loss, runs[1][0].validation_loss, rtol=1e-4)
    for key, expected in runs[0][1].items():
        np.testing.assert_allclose(runs[1][1][key], expected, atol=1e-5)


def test_a_body_that_the_head_reaches_past_is_run_whole():
    class Skip(cnn.Module):
        def __init__(self):
            super().__init__(seed=0)
            self.body, self.head = cnn.Linear(3, 3), cnn.Linear(3, 3)
            self.body.frozen = True

        def forward(self, x):
            return self.head(self.body(x)) + x

    x = RNG.standard_normal((40, 3)).astype(np.float32)
    plain, same = (
        fitted(Skip(), x, x.argmax(axis=1), augment=augment)
        for augment in (None, [lambda images, rng: images])
    )
    assert_same_weights(plain.model, same.model)


@pytest.mark.parametrize(
    "features",
    [
        lambda net, x: net.body(2 * x if net.training else x),
        lambda net, x: net.body(x) if net.training else net.body(x) + net.body(-x),
    ],
)
def test_a_frozen_body_that_differs_in_inference_is_run_at_every_step(features):
    class Net(cnn.Module):
        def __init__(self):
            super().__init__(seed=0)
            self.body, self.head = cnn.Linear(4, 4), cnn.Linear(4, 2)
            self.body.frozen = True

        def forward(self, x):
            return self.head(features(self, x))

    x, y = np.random.default_rng(0).random((8, 4), np.float32), np.arange(8) % 2
    fitted, stepped = (cnn.Trainer(Net(), cnn.SGD(lr=0.1)) for _ in range(2))
    fitted.fit(x, y, epochs=4, progress=False)
    for _ in range(4):
        stepped.step(x, y)
    np.testing.assert_allclose(fitted.model.head.weight, stepped.model.head.weight, atol=1e-6)
