import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from support.training import assert_same_weights, digits, small_model, stateful_trainer

import cnn
from cnn.data import rows


def fit(trainer, count=200, **options):
    return trainer.fit(*digits(count), **{"progress": False} | options)


def sgd(model=None, lr=0.05, loss=None):
    return cnn.Trainer(model or small_model(), cnn.SGD(lr=lr, momentum=0.9), loss)


def test_it_learns_mnist():
    trainer = sgd()
    history = fit(trainer, 5000, epochs=2, validation=0.1, schedule=cnn.Cosine())
    images, labels = digits(1000, 50_000)
    assert np.mean(trainer.model.predict(images) == labels) > 0.87
    assert history.loss[1] < history.loss[0]
    assert trainer.model.input_range == (0, 1) and trainer.model.picture.mode == "glyph"


def test_fit_equals_the_loop_written_by_hand():
    seen = []

    def watch(images, rng):
        seen.append(images)
        return images

    x = np.random.default_rng(0).standard_normal((50, 3)).astype(np.float32)
    trainer, twin = (sgd(cnn.Sequential(cnn.Linear(3, 2), seed=1)) for _ in range(2))
    history = trainer.fit(
        x, x[:, 0] > 0, epochs=2, batch_size=16, schedule=cnn.Step(1, 0.5), augment=[watch]
    )
    for epoch, shuffled in enumerate(seen):
        twin.optimizer.lr = 0.05 * 0.5**epoch
        total = right = 0
        for batch in np.split(shuffled, [16, 32, 48]):
            labels = (batch[:, 0] > 0).astype(int)
            right += np.sum(twin.model(batch).argmax(axis=1) == labels)
            total += twin.step(batch, labels) * len(batch)
        assert history.loss[epoch] == pytest.approx(total / 50)
        assert history.accuracy[epoch] == right / 50
    assert_same_weights(trainer.model, twin.model)
    assert history.lr == [0.05, 0.025] and trainer.optimizer.lr == 0.05


def test_the_same_seed_gives_the_same_model():
    first, second, other = stateful_trainer(), stateful_trainer(), stateful_trainer()
    options = {"validation": 0.1, "augment": [cnn.Shift(2)]}
    for trainer, seed in ((first, None), (second, None), (other, 1)):
        fit(trainer, seed=seed, **options)
    assert_same_weights(first.model, second.model)
    with pytest.raises(AssertionError):
        assert_same_weights(first.model, other.model)


def test_two_fits_continue_like_one():
    once, twice = stateful_trainer(), stateful_trainer()
    fit(once, epochs=2)
    fit(twice)
    fit(twice)
    assert_same_weights(once.model, twice.model)


def test_the_best_weights_are_kept_and_patience_stops_the_run(tmp_path):
    trainer, held = sgd(), digits(200, 1000)

    def spoil_after_two_epochs(trainer, history):
        if history.epochs >= 2:
            trainer.model.load_state_dict(small_model().state_dict())
            trainer.optimizer.lr = 0

    history = fit(
        trainer, 500, epochs=9, validation=held, patience=3, out=tmp_path,
        callbacks=[spoil_after_two_epochs],
    )  # fmt: skip
    assert (history.best_epoch, history.epochs, history.lr[2]) == (2, 5, 0)
    assert np.mean(trainer.model.predict(held[0]) == held[1]) == history.validation_accuracy[1]
    loss = cnn.CrossEntropyLoss()(trainer.model(held[0]), held[1])[0]
    assert history.validation_loss[1] == pytest.approx(loss, rel=1e-5)
    assert_same_weights(cnn.load(tmp_path / "model.safetensors"), trainer.model)


def test_a_callback_stops_the_run():
    assert fit(sgd(), epochs=9, callbacks=[lambda _, history: history.epochs == 2]).epochs == 2


def test_averaging_keeps_the_mean_of_the_last_weights_with_their_own_statistics():
    model = small_model(cnn.BatchNorm2d(4, momentum=1.0))
    seen = []
    fit(
        sgd(model), 64, epochs=6, average=0.5,
        callbacks=[lambda trainer, _: seen.append(trainer.model.state_dict()["0.weight"])],
    )  # fmt: skip
    state = model.state_dict()
    np.testing.assert_allclose(state["0.weight"], np.mean(seen[3:], axis=0), atol=1e-6)
    actual_mean = model[0](digits(64)[0]).mean(axis=(0, 2, 3))
    np.testing.assert_allclose(state["1.running_mean"], actual_mean, atol=1e-5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_trains_on_alike_and_apart(duplicate):
    trainer, batch = stateful_trainer(), digits(16)
    trainer.step(*batch)
    twin = duplicate(trainer)
    assert [trainer.step(*batch) for _ in range(3)] == [twin.step(*batch) for _ in range(3)]


def test_a_replaced_optimizer_takes_effect():
    trainer, batch = sgd(), digits(16)
    trainer.step(*batch)
    trainer.optimizer = cnn.SGD(lr=0)
    assert trainer.step(*batch) == trainer.step(*batch)


@pytest.mark.parametrize(
    ("labels", "given", "outputs", "classes"),
    [
        (["dog", "cat"], None, 2, ["cat", "dog"]),
        ([7, 3], None, 2, [3, 7]),
        ([2.0, 1.0], None, 2, [1.0, 2.0]),
        ([3, 1], None, 4, [0, 1, 2, 3]),
        (["dog", "cat"], ["dog", "cat"], 2, ["dog", "cat"]),
    ],
)
def test_predict_gives_back_the_users_own_labels(labels, given, outputs, classes):
    x, y = np.eye(2, dtype=np.float32), np.array(labels)
    model = cnn.Sequential(cnn.Linear(2, outputs), seed=0)
    sgd(model, lr=0.5).fit(x, y, classes=given, epochs=15, progress=False)
    assert model.classes == classes
    assert list(model.predict(x)) == labels


def test_a_second_fit_on_some_classes_keeps_their_outputs():
    x, model = np.eye(3, dtype=np.float32), cnn.Sequential(cnn.Linear(3, 3), seed=0)
    sgd(model).fit(x, ["a", "b", "c"], progress=False)
    sgd(model).fit(x[1:], ["b", "c"], progress=False)
    assert model.classes == ["a", "b", "c"]


def test_regression():
    x = np.random.default_rng(0).standard_normal((200, 2))
    model = cnn.Sequential(cnn.Linear(2, 1), seed=0)
    history = sgd(model, loss=cnn.MSELoss()).fit(
        x, x @ [2, -3], epochs=12, batch_size=10, validation=0.2, progress=False
    )
    np.testing.assert_allclose(model.state_dict()["0.weight"], [[2, -3]], atol=0.01)
    assert (model.classes, history.accuracy, history.problems) == (None, [], [])


def test_classes_make_one_hot_targets_for_a_loss_that_needs_them():
    trainer = sgd(lr=0.2, loss=cnn.BCEWithLogitsLoss())
    history = fit(trainer, 2000, classes=range(10), epochs=2, validation=0.1)
    assert history.validation_accuracy[-1] > 0.7


def test_a_memory_map_is_never_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 2**17)
    images, labels = digits(6000)
    np.save(tmp_path / "x.npy", images / np.float32(255))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[:, :, ::-1]
    trainer = sgd()
    tracemalloc.start()
    trainer.fit(mapped, labels, validation=0.5, augment=[cnn.Shift(1)], out=tmp_path / "run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 3


def test_batch_norm_takes_a_stray_sample_but_not_batches_of_one():
    def trainer():
        return sgd(cnn.Sequential(cnn.Flatten(), cnn.Linear(784, 10), cnn.BatchNorm1d(10)))

    assert np.isfinite(fit(trainer(), 65, batch_size=32).loss[0])
    with pytest.raises(ValueError, match="one value per channel"):
        fit(trainer(), batch_size=1)
    assert fit(sgd(small_model(cnn.BatchNorm2d(4)), lr=0.001), 20, batch_size=1).epochs == 1


def test_divergence_names_the_cause_and_keeps_the_best_model(tmp_path):
    trainer, states = sgd(), []

    def explode(trainer, history):
        states.append(trainer.model.state_dict())
        trainer.optimizer.lr = 1e30

    with pytest.raises(
        cnn.DivergenceError, match=r"epoch 2.*learning rate 1e\+30.*epoch 1 are kept"
    ):
        fit(trainer, epochs=3, out=tmp_path, callbacks=[explode])
    np.testing.assert_equal(cnn.load(tmp_path / "model.safetensors").state_dict(), states[0])
    np.testing.assert_equal(trainer.model.state_dict(), states[0])


def test_divergence_blames_unscaled_inputs():
    x = np.random.default_rng(0).uniform(0, 255, (640, 4))
    trainer = sgd(cnn.Sequential(cnn.Linear(4, 1)), loss=cnn.MSELoss())
    with pytest.raises(cnn.DivergenceError, match=r"inputs run from .* scale them"):
        trainer.fit(x, x[:, 0], epochs=5, progress=False)


X, Y = np.zeros((20, 1, 28, 28), np.uint8), np.arange(20) % 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": Y[:19]}, "20 images but 19 labels"),
        ({"labels": Y + 1, "classes": range(10)}, "label 10 is out of range"),
        ({"labels": Y % 9 * 2}, "label 10 is out of range"),
        ({"labels": np.arange(20)}, "20 classes"),
        ({"labels": np.eye(5)[Y % 5]}, "one class a sample"),
        ({"labels": np.where(Y, Y, np.nan)}, "NaN"),
        ({"classes": [0] * 10}, "twice"),
        ({"images": X.astype(str)}, "holds text"),
        ({"images": X[:0], "labels": Y[:0]}, "one or more"),
        ({"images": X + np.nan}, "NaN"),
        ({"images": X[:, 0, 0]}, "28"),
        ({"validation": 1}, "validation"),
        ({"validation": (X[:, :, :9], Y)}, "validation images have shape"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"patience": 2}, "patience needs validation"),
        ({"monitor": "loss"}, "monitor needs validation"),
        ({"metrics": len, "validation": (X, Y)}, "metrics must be a list"),
        ({"resume": True}, "needs out"),
        ({"schedule": cnn.Cosine}, "schedule"),
        ({"augment": cnn.Shift(1)}, "augment must be a list"),
        ({"callbacks": print}, "callbacks must be a list"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    trainer = sgd()
    with pytest.raises((ValueError, TypeError), match=message):
        trainer.fit(**{"images": X, "labels": Y} | change)
    assert_same_weights(trainer.model, small_model())
