"""Each task, from `fit` to its answers and its file. Measures are checked by scikit-learn's."""

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics
from support.training import discs, fitted, pixel_model

import cnn
from cnn.app.cli import main
from cnn.data import Split, rows
from cnn.tasks.base import places, sigmoid

RNG = np.random.default_rng(0)
X = RNG.standard_normal((200, 3)).astype(np.float32)
IMAGES, MASKS = discs(24)


def linear(outputs, *last):
    return cnn.Sequential(cnn.Linear(3, outputs), *last, seed=0)


def reloaded(model, folder):
    model.save(folder / "model.safetensors")
    return cnn.load(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "task"),
    [
        (cnn.CrossEntropyLoss(), 3, X.argmax(axis=1), "classification"),
        (cnn.CrossEntropyLoss(), 3, np.eye(3)[X.argmax(axis=1)], "classification"),
        (cnn.BCEWithLogitsLoss(), 1, X[:, 0] > 0, "classification"),
        (cnn.BCEWithLogitsLoss(), 1, np.where(X[:, 0] > 0, "yes", "no"), "classification"),
        (cnn.BCEWithLogitsLoss(), 1, np.where(X[:, 0] > 0, 1, -1), "classification"),
        (cnn.BCEWithLogitsLoss(), 1, sigmoid(X[:, :1]), "classification"),
        (cnn.BCEWithLogitsLoss(), 3, X > 0, "multilabel"),
        (cnn.BCEWithLogitsLoss(), 3, 0.1 + 0.8 * (X > 0), "multilabel"),
        (cnn.BCEWithLogitsLoss(), 3, sigmoid(X), "regression"),
        (cnn.MSELoss(), 1, X[:, 0] > 0, "regression"),
        (cnn.L1Loss(), 3, X, "regression"),
        (None, 3, X.argmax(axis=1), "classification"),
        (None, 1, X[:, 0] > 0, "classification"),
        (None, 3, X > 0, "multilabel"),
        (None, 1, X[:, 0], "regression"),
    ],
)
def test_the_task_follows_from_the_loss_and_the_targets(loss, outputs, targets, task, tmp_path):
    model = fitted(linear(outputs), X, targets, loss=loss, epochs=3, validation=0.1).model
    loaded = reloaded(model, tmp_path)
    assert model.task == loaded.task == task
    assert cnn.Trainer(loaded, cnn.SGD()).evaluate(X, targets).task.name == task


@pytest.mark.parametrize("labels", [[0, 1], [False, True], ["no", "yes"], [-1, 1]])
def test_one_output_stands_for_two_classes(labels):
    y = np.array(labels)[(X[:, 0] > 0).astype(int)]
    model = fitted(linear(1), X, y, loss=cnn.BCEWithLogitsLoss()).model
    assert np.mean(model.predict(X) == y) > 0.95
    np.testing.assert_allclose(model.predict_proba(X)[:, 1:], sigmoid(model(X)), atol=1e-6)


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (17.9, 3), (3e5, 5e4), (0, 1e-4)])
@pytest.mark.parametrize("loss", [cnn.MSELoss(), cnn.L1Loss()])
def test_numbers_are_learnt_and_answered_in_the_users_units(mean, deviation, loss, tmp_path):
    y = mean + deviation * X[:, :1]
    options = {"validation": (X, y), "out": tmp_path, "schedule": cnn.Cosine()}
    trainer = fitted(linear(1), X, y[:, 0], loss=loss, **options)
    for model in (trainer.model, cnn.load(tmp_path), cnn.load(tmp_path / "last.safetensors")):
        np.testing.assert_allclose(model.predict(X), y[:, 0], atol=0.05 * deviation)
        np.testing.assert_array_equal(model.predict(X), model(X)[:, 0])
    result, history = trainer.evaluate(X, y), trainer.history
    error = metrics.mean_absolute_error(y, trainer.model(X))
    assert result.mean_absolute_error == pytest.approx(error, rel=1e-3)
    assert history.validation_loss[history.best_epoch - 1] == pytest.approx(result.loss, rel=0.05)
    with pytest.raises(ValueError, match="not probabilities"):
        trainer.model.predict_proba(X)


def test_columns_on_different_scales_are_all_learnt_and_a_second_fit_goes_on():
    y = X * [1e4, 1e-2, 1] + [5e4, 0, -300]
    trainer = fitted(linear(3), X, y, loss=cnn.MSELoss(), task="regression", classes=[*"abc"])
    assert min(trainer.evaluate(X, y).as_dict()["r2"]) > 0.99
    again = fitted(trainer.model, X, y, loss=cnn.MSELoss(), epochs=1, lr=1e-6)
    assert min(again.evaluate(X, y).as_dict()["r2"]) > 0.99
    assert min(trainer.evaluate(X, y[:, ::-1], classes=[*"cba"]).as_dict()["r2"]) > 0.99


@pytest.mark.parametrize(("last", "loss"), [([], cnn.BCEWithLogitsLoss()), ([cnn.Sigmoid()], None)])
def test_several_labels_can_all_be_certain(last, loss, tmp_path):
    trainer = fitted(linear(3, *last), X, X > 0, loss=loss, classes=[*"abc"], epochs=20)
    model, both = reloaded(trainer.model, tmp_path), np.float32([[3, 3, -3]])
    np.testing.assert_allclose(model.predict_proba(both), [[1, 1, 0]], atol=0.01)
    assert model.predict(both).tolist() == [[True, True, False]]
    noisy = (X + RNG.standard_normal(X.shape)) > 0
    expected = metrics.f1_score(noisy, model.predict(X), average="macro")
    assert trainer.evaluate(X, noisy).macro_f1 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("outputs", "loss", "masks"),
    [
        (1, cnn.BCEWithLogitsLoss(), MASKS[:, None]),
        (1, cnn.BCEWithLogitsLoss(), MASKS * np.uint8(255)),
        (1, None, MASKS.astype(bool)),
        (2, cnn.CrossEntropyLoss(), MASKS * np.uint8(255)),
        (2, None, 7 + 300 * MASKS.astype(int)),
    ],
)
def test_masks_come_back_in_the_users_values_and_move_with_flips(outputs, loss, masks, tmp_path):
    options = {
        "loss": loss,
        "augment": [cnn.Flip(), cnn.Shift(3), cnn.RandomCrop(12)],
        "batch_size": 4,
    }
    trainer = fitted(pixel_model(outputs), IMAGES, masks, validation=0.2, **options)
    model, truth = reloaded(trainer.model, tmp_path), masks.reshape(MASKS.shape)
    predicted, result = model.predict(IMAGES), trainer.evaluate(IMAGES, masks)
    assert model.task == "segmentation" and predicted.shape == MASKS.shape
    assert model.predict_proba(IMAGES[:2]).shape == (2, 2, 16, 16)
    flat = truth.ravel(), predicted.ravel()
    assert result.dice == pytest.approx(metrics.f1_score(*flat, average="macro"))
    assert result.mean_iou == pytest.approx(metrics.jaccard_score(*flat, average="macro"))
    assert result.dice > 0.95 and trainer.history.monitor == "mean_iou"
    wide = np.tile(IMAGES[0, 0], (2, 3))[:29, :45]
    (answer,) = model.predict(Image.fromarray(wide))
    assert np.mean(answer == np.tile(truth[0], (2, 3))[:29, :45]) > 0.97
    assert [mask.shape for mask in model.predict([IMAGES[0], Image.fromarray(wide)])] == [
        (16, 16),
        (29, 45),
    ]


@pytest.mark.parametrize("loss", [cnn.CrossEntropyLoss(), cnn.BCEWithLogitsLoss()])
def test_scores_may_keep_axes_of_size_one(loss):
    model, y = cnn.Sequential(cnn.Conv2d(3, 3, 1), seed=0), X.argmax(axis=1)
    fitted(model, X[..., None, None], y, loss=loss, classes=range(3), validation=0.1)
    assert np.mean(model.predict(X[..., None, None]) == y) > 0.9


class Squeezed(cnn.Module):
    def __init__(self, body):
        super().__init__(seed=0)
        self.body = body

    def forward(self, x):
        return self.body(x).squeeze(1)


@pytest.mark.parametrize(
    ("body", "x", "y", "loss"),
    [
        (lambda: linear(1), X, (X[:, 0] > 0).astype("f"), cnn.BCEWithLogitsLoss()),
        (lambda: linear(1), X, 500 + 20 * X[:, 0], cnn.MSELoss()),
        (lambda: pixel_model(1), IMAGES, MASKS * np.uint8(255), cnn.BCEWithLogitsLoss()),
    ],
)
def test_a_lone_output_may_be_squeezed_out(body, x, y, loss):
    plain, squeezed = (
        fitted(model, x, y, loss=loss, validation=0.2, epochs=3)
        for model in (body(), Squeezed(body()))
    )
    assert squeezed.history.validation_loss == pytest.approx(plain.history.validation_loss, 1e-3)
    np.testing.assert_allclose(squeezed.model.predict(x), plain.model.predict(x), rtol=1e-4)
    assert squeezed.model.task == plain.model.task


def test_a_softmax_before_a_permute_is_not_applied_twice():
    class ChannelsLast(cnn.Module):
        def forward(self, x):
            return x.permute(0, 2, 3, 1).softmax(3).permute(0, 3, 1, 2)

    model, x = ChannelsLast(), RNG.random((1, 2, 3, 3), np.float32)
    model.task = "segmentation"
    np.testing.assert_array_equal(model.predict_proba(x), model(x))


def test_a_network_of_one_size_gives_a_files_mask_at_the_files_size():
    class Fixed(cnn.Module):
        def __init__(self):
            super().__init__(seed=0)
            self.body = pixel_model(2)

        def forward(self, x):
            return self.body(x).flatten(1).view(-1, 2, 16, 16)

    model = fitted(Fixed(), IMAGES, MASKS, batch_size=4).model
    (answer,) = model.predict(Image.fromarray(IMAGES[0, 0].repeat(3, 0).repeat(5, 1)))
    assert np.mean(answer == MASKS[0].repeat(3, 0).repeat(5, 1)) > 0.95


@pytest.mark.parametrize(
    ("loss", "targets", "tolerance"),
    [
        (cnn.MSELoss(), 255 - IMAGES, 12),
        (cnn.BCEWithLogitsLoss(), 255 - IMAGES, 12),
        (cnn.MSELoss(), MASKS, 0.1),
        (cnn.MSELoss(), IMAGES.astype(np.float32), 12),
        (cnn.MSELoss(), IMAGES.astype(np.uint16) * 10 + 29000, 80),
    ],
)
def test_images_as_targets_are_answered_on_their_own_scale(loss, targets, tolerance, tmp_path):
    options = {"batch_size": 4, "epochs": 20, "schedule": cnn.Cosine()}
    model = reloaded(fitted(pixel_model(1), IMAGES, targets, loss=loss, **options).model, tmp_path)
    answers, gain = model.predict(IMAGES), 255 if targets.max() == 1 else 1
    assert np.abs(answers - targets).mean() < tolerance
    drawn = np.array(model.get_task().picture(answers[0]), float)
    assert np.abs(drawn / gain - targets[0]).mean() < 1.5 * tolerance


@pytest.mark.parametrize("depths", [IMAGES / 40 + 2, IMAGES - 100.0])
def test_predicted_amounts_are_saved_with_their_fractions_and_signs(depths, tmp_path):
    model = fitted(pixel_model(1), IMAGES, depths, loss=cnn.MSELoss(), batch_size=4).model
    model.save(path := str(tmp_path / "model.safetensors"))
    Image.fromarray(IMAGES[0, 0]).save(image := str(tmp_path / "a.png"))
    main(["predict", path, image, "--out", str(tmp_path / "out")])
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.tif"), model.predict(image)[0][0])


def test_a_table_of_numbers_meets_folders_with_leading_zeros():
    assert places([10, 1, 2], ["01", "02", "10"]).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("values", "ignored", "outputs", "classes"),
    [
        ([0, 1], -100, 2, [0, 1]),
        ([0, 1], -100, 3, [0, 1, 2]),
        ([5, 7], 255, 2, [5, 7]),
        ([1, 2], 0, 2, [1, 2]),
        ([1, 2], 0, 3, [0, 1, 2]),
        ([5, 7], 1, 3, [1, 5, 7]),
    ],
)
def test_ignore_index_is_one_of_the_users_labels(values, ignored, outputs, classes):
    truth = np.array(values)[(X[:, 0] > 0).astype(int)]
    labels = np.where(X[:, 1] > -0.5, ignored, truth)  # most, so that some batches have no other
    loss = cnn.CrossEntropyLoss(ignore_index=ignored)
    trainer = fitted(linear(outputs), X, labels, loss=loss, batch_size=4, validation=0.2, epochs=4)
    kept = labels != ignored
    assert trainer.model.classes == classes and trainer.history.accuracy[-1] > 0.85
    right = np.mean(trainer.model.predict(X[kept]) == truth[kept])
    assert trainer.evaluate(X, labels).accuracy == pytest.approx(right) and right > 0.9


def test_ignored_pixels_count_for_nothing():
    masks = np.where(RNG.random(MASKS.shape) < 0.6, np.uint8(255), MASKS)
    loss = cnn.CrossEntropyLoss(ignore_index=255)
    trainer = fitted(pixel_model(2), IMAGES, masks, loss=loss, batch_size=4)
    assert trainer.model.classes == [0, 1] and 0.97 < trainer.history.accuracy[-1] <= 1
    assert trainer.evaluate(IMAGES, masks).dice > 0.95


def test_steps_alone_give_the_right_kind_of_answer():
    trainer = cnn.Trainer(linear(1), cnn.SGD(lr=0.1), cnn.MSELoss())
    for _ in range(60):
        trainer.step(X, 17.9 + X[:, :1])
    np.testing.assert_allclose(trainer.model.predict(X), 17.9 + X[:, :1], atol=0.01)
    pixels, floats = (cnn.Trainer(pixel_model(1), cnn.SGD(), cnn.MSELoss()) for _ in range(2))
    assert pixels.step(IMAGES, IMAGES) == pytest.approx(floats.step(IMAGES, IMAGES / 255))


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "options", "message"),
    [
        (cnn.CrossEntropyLoss(), 1, X[:, 0], {}, "MSELoss"),
        (cnn.CrossEntropyLoss(), 3, X > 0, {}, "BCEWithLogitsLoss"),
        (cnn.BCEWithLogitsLoss(), 3, X * 10, {}, "from 0 to 1"),
        (cnn.MSELoss(), 2, X, {}, "shaped like the model's output"),
        (cnn.MSELoss(), 3, X * np.nan, {}, "NaN"),
        (cnn.MSELoss(), 3, X, {"validation": (X, X * np.nan)}, "validation labels hold NaN"),
        (None, 3, X, {"task": "ranking"}, "task must be"),
    ],
)
def test_targets_that_do_not_suit_are_refused(loss, outputs, targets, options, message):
    with pytest.raises(ValueError, match=message):
        fitted(linear(outputs), X, targets, loss=loss, **options)


@pytest.mark.parametrize("scales_itself", [False, True])
def test_only_a_model_that_scales_pixels_itself_has_other_floats_brought_to_them(scales_itself):
    first = [cnn.Normalize(0.5, 0.25)] * scales_itself
    model, y = cnn.Sequential(*first, cnn.Flatten(), cnn.Linear(None, 2)), MASKS[:, 8, 8]
    fitted(model, IMAGES, y, epochs=1)
    floats = np.float32(IMAGES / 127.5 - 1)
    fitted(model, floats, y, epochs=1)
    scores = model(IMAGES if scales_itself else floats)
    expected = sigmoid(scores[:, 1] - scores[:, 0])
    np.testing.assert_allclose(model.predict_proba(floats)[:, 1], expected, atol=1e-3)


def test_indices_mean_the_same_to_fit_and_to_evaluate():
    y, named = X.argmax(axis=1), linear(3)
    named.classes = [*"cab"]
    for trainer in (fitted(named, X, y), fitted(linear(3), X, y, classes=[1, 2, 3])):
        right = trainer.model.predict(X) == np.array(trainer.model.classes)[y]
        assert trainer.evaluate(X[y > 0], y[y > 0]).accuracy == right[y > 0].mean() > 0.9
    assert fitted(named, X, y, epochs=1).model.classes == [*"cab"]
    assert fitted(fitted(linear(3), X, np.array([*"cab"])[y]).model, X, y).model.classes == [
        0,
        1,
        2,
    ]


def test_masks_that_hold_the_given_classes_are_read_so_in_every_block(monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 1)
    images, masks = IMAGES.copy(), MASKS + 1
    images[0], masks[0] = 50, 1  # on its own, this could be an index
    trainer = fitted(pixel_model(2), images, masks, classes=[1, 2], batch_size=4)
    assert trainer.evaluate(images[:1], masks[:1]).accuracy == 1


@pytest.mark.parametrize(
    ("first", "second", "gain"),
    [
        (np.uint8, np.float32, 1),
        (np.float32, np.uint8, 1),
        (np.float32, np.int64, 1),
        (np.uint16, np.float64, 3),
        (np.float32, np.uint16, 3),
    ],
)
def test_a_second_fit_on_the_same_values_in_another_type_learns_the_same(first, second, gain):
    images, answers = IMAGES.astype(int) * gain, []
    for again in first, second:
        model = pixel_model(2)
        for dtype in first, again:
            fitted(model, images.astype(dtype), MASKS, epochs=1)
        answers += [model.predict_proba(images.astype(dtype)) for dtype in (first, second)]
    for answer in answers[1:]:
        np.testing.assert_allclose(answer, answers[0], atol=1e-4)


def test_a_second_fit_keeps_the_task_of_the_first():
    x, flags = np.float32(np.eye(4)), np.array([[1, 0], [0, 1], [1, 1], [0, 0]])
    for targets, task in (flags, "multilabel"), (np.arange(4.0)[:, None], "regression"):
        trainer = fitted(cnn.Sequential(cnn.Linear(4, targets.shape[1])), x, targets)
        trainer.fit(x[:2], targets[:2], progress=False)
        assert trainer.model.task == task


def test_float_pixels_are_refused_as_the_targets_of_a_model_of_8_bit_ones():
    trainer = fitted(pixel_model(1), IMAGES, IMAGES, loss=cnn.MSELoss(), epochs=1)
    with pytest.raises(ValueError, match="pass uint8"):
        trainer.evaluate(IMAGES, IMAGES.astype(np.float32))


@pytest.mark.parametrize("named", [False, True])
def test_minus_100_is_a_class_if_the_model_has_an_output_for_it(named):
    places, classes = np.digitize(X[:, 0], [-0.5, 0.5]), [-100, 0, 100]
    labels = np.take(classes, places)
    options = {"classes": classes} if named else {}
    model = fitted(linear(3), X, places if named else labels, **options).model
    assert np.mean(model.predict(X) == labels) > 0.9


def test_one_output_answers_with_integers_after_targets_that_are_floats():
    targets = (X[:, :1] > 0).astype(np.float32)
    model = fitted(linear(1), X, targets, loss=cnn.BCEWithLogitsLoss()).model
    assert model.predict(X).dtype == np.int64


def refitted(model, data):
    """It learns nothing more, so its answers show whether their meaning has changed."""
    cnn.Trainer(model, cnn.SGD(lr=1e-20)).fit(data, progress=False)
    return model


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_second_fit_finds_its_columns_by_name(task):
    model, flags = linear(2), np.float32(X[:, :2] > 0)
    cnn.Trainer(model, cnn.Adam(0.1)).fit(
        Split(X, flags, classes=["a", "b"], task=task), epochs=20, progress=False
    )
    swapped = Split(X, flags[:, ::-1], classes=["b", "a"], task=task)
    before = cnn.Trainer(model, cnn.Adam()).evaluate(swapped).loss
    assert refitted(model, swapped).classes == ["a", "b"]
    assert cnn.Trainer(model, cnn.Adam()).evaluate(swapped).loss == pytest.approx(before)


def test_a_second_fit_may_lack_a_class():
    model, labels = linear(3), X.argmax(axis=1)
    fitted(model, X, labels, classes=["a", "b", "c"], epochs=30)
    some = Split(X[labels > 0], labels[labels > 0] - 1, classes=["b", "c"])
    history = cnn.Trainer(model, cnn.SGD(lr=1e-20)).fit(some, progress=False)
    assert model.classes == ["a", "b", "c"] and history.accuracy[0] > 0.8


def test_an_outlier_in_a_second_set_leaves_the_scale_alone():
    model, first = pixel_model(2), np.float32(IMAGES) + 1000
    second = first.copy()
    second[0, 0, 0, 0] = 9000
    answers = [
        refitted(model, Split(x, MASKS, rule=cnn.InputRule.of(x).conditioned())).predict_proba(
            first
        )
        for x in (first, second)
    ]
    np.testing.assert_allclose(*answers, atol=1e-6)
