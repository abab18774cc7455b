"""The estimators, under scikit-learn's own checks and in its own tools."""

import datetime

import numpy as np
import pytest

import cnn

pytest.importorskip("sklearn")

from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cnn.sklearn import CNNClassifier, CNNFeatures

DIGITS, LABELS = load_digits(return_X_y=True)  # 8×8, from 0 to 16
X, HELD, Y, HELD_Y = train_test_split(DIGITS, LABELS, train_size=500, random_state=0)


def quick(*arguments, **options):
    return CNNClassifier(*arguments, **{"width": 8, "epochs": 4, "random_state": 0} | options)


@pytest.fixture(scope="module")
def fitted():
    return quick((1, 8, 8)).fit(X, Y)


@parametrize_with_checks([CNNClassifier(), CNNFeatures(cnn.Sequential(cnn.Tanh()))])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_the_defaults_learn_digits():
    classifier = CNNClassifier(random_state=0).fit(X, Y)
    assert classifier.model_.input_shape == (1, 8, 8)
    assert classifier.score(HELD, HELD_Y) > 0.96


@pytest.mark.parametrize(
    "rescale",
    [
        lambda x: x / 16,
        lambda x: x * 1e-20,
        lambda x: x * 1e25,
        lambda x: 5000 + x,
        lambda x: (15 * x).astype(np.uint8),
        lambda x: (4000 * x).astype(np.uint16),
        lambda x: x.astype(np.int64) - 8,
        lambda x: x > 8,
    ],
)
def test_any_scale_and_dtype(rescale):
    assert quick().fit(rescale(X), Y).score(rescale(HELD), HELD_Y) > 0.88


@pytest.mark.parametrize(("fit", "predict"), [(np.uint8, float), (float, np.uint8)])
def test_a_value_means_the_same_in_every_dtype(fit, predict):
    classifier = quick().fit(X.astype(fit), Y)
    expected = classifier.predict_proba(HELD.astype(fit))
    np.testing.assert_allclose(classifier.predict_proba(HELD.astype(predict)), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(64,), (8, 8), (1, 8, 8), (8, 8, 1)])
@pytest.mark.parametrize("input_shape", [None, (1, 8, 8)])
def test_flat_and_image_shaped_samples_give_the_same_model(fitted, shape, input_shape):
    classifier = quick(input_shape).fit(X.reshape(-1, *shape), Y)
    assert classifier.n_features_in_ == 64
    np.testing.assert_allclose(
        classifier.predict_proba(HELD), fitted.predict_proba(HELD), atol=1e-3
    )


def test_colour_may_come_first_or_last():
    first = np.stack([X, 16 - X, X**2], axis=1).reshape(-1, 3, 8, 8)
    last = first.transpose(0, 2, 3, 1)
    expected = quick().fit(first, Y).predict_proba(first)
    for input_shape, samples in (None, last), ((8, 8, 3), last.reshape(-1, 192)), ((3, 8, 8), last):
        classifier = quick(input_shape).fit(samples, Y)
        np.testing.assert_allclose(classifier.predict_proba(samples), expected, atol=1e-3)
        np.testing.assert_allclose(classifier.predict_proba(first), expected, atol=1e-3)


@pytest.mark.parametrize(
    "names",
    [
        np.array(["odd", "even"]),
        np.array([b"odd", b"even"]),
        np.array([True, False]),
        np.array([700, -3]),
        np.array([7.0, 2.0]),
        np.array([700, -3], object),
        np.array([datetime.date(2001, 2, 3), datetime.date(2000, 1, 1)]),
    ],
    ids=repr,
)
def test_any_kind_of_label(names, tmp_path):
    classifier = quick().fit(X, names[Y % 2])
    predicted = classifier.predict(HELD)
    assert predicted.dtype == names.dtype
    assert np.mean(predicted == names[HELD_Y % 2]) > 0.9
    classifier.model_.save(tmp_path / "model.safetensors")


@pytest.mark.filterwarnings("error")
def test_data_frames_keep_their_column_names():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X).add_prefix("pixel")
    classifier = quick().fit(frame, pandas.Series(Y.astype(str), dtype="category"))
    assert list(classifier.feature_names_in_) == list(frame.columns)
    assert classifier.score(frame, Y.astype(str)) > 0.9
    with pytest.raises(ValueError, match="same order"):
        classifier.predict(frame.iloc[:, ::-1])


def test_the_model_holds_its_scaling_and_classes(fitted):
    assert list(fitted.model_.predict(HELD)) == list(fitted.predict(HELD))


def test_own_layers_adapt_to_the_data_and_are_not_changed():
    layers = [cnn.Conv2d(None, 4, 3), cnn.ReLU()]
    classifier = quick(layers=layers, epochs=10, validation=0.1, augment=[cnn.Shift(0)]).fit(X, Y)
    assert classifier.score(HELD, HELD_Y) > 0.85
    assert len(classifier.history_.validation_accuracy) == 10
    assert layers[0].in_channels is None


def test_model_selection_in_two_processes():
    pipeline = make_pipeline(StandardScaler(), quick((1, 8, 8)))
    search = GridSearchCV(pipeline, {"cnnclassifier__lr": [1e-6, 0.01]}, cv=2, n_jobs=2).fit(X, Y)
    assert search.best_params_ == {"cnnclassifier__lr": 0.01}
    images = X.reshape(-1, 1, 8, 8)
    scores = cross_val_score(quick(), images, Y, cv=2, n_jobs=2)
    assert list(scores) == list(cross_val_score(quick(), images, Y, cv=2))
    assert scores.min() > 0.7


def test_mistakes_are_named(fitted):
    with pytest.raises(ValueError, match=r"\(500, 64\).*\(1, 28, 28\).*784"):
        quick((1, 28, 28)).fit(X, Y)
    with pytest.raises(ValueError, match=r"\(1297, 4, 16\).*\(1, 8, 8\)"):
        fitted.predict(HELD.reshape(-1, 4, 16))
    with pytest.raises(TypeError, match="none missing"):
        quick().fit(X, [None, *map(str, Y[1:])])
    with pytest.raises(TypeError, match="model_"):
        CNNFeatures(fitted).fit(X)


def test_features_are_what_the_last_linear_layer_reads(fitted, tmp_path):
    model = fitted.model_
    model.save(tmp_path / "model.safetensors")
    activations = model.activations(HELD.reshape(-1, 1, 8, 8))
    for source in model, tmp_path / "model.safetensors":
        features = CNNFeatures(source).fit(X).transform(HELD.astype(np.uint8))
        np.testing.assert_allclose(features, activations[-2], atol=1e-4)
    early = CNNFeatures(model, stop=2).fit(X)
    np.testing.assert_allclose(early.transform(HELD), activations[1].reshape(-1, 512), atol=1e-4)
    assert len(early.get_feature_names_out()) == 512


def test_features_survive_cloning_in_a_pipeline(fitted):
    pipeline = make_pipeline(CNNFeatures(fitted.model_), LogisticRegression(max_iter=500))
    assert cross_val_score(pipeline, HELD[:400], HELD_Y[:400], cv=2, n_jobs=2).min() > 0.88


def test_features_refuse_another_scale():
    pixels = (15 * X).astype(np.uint8)
    transformer = CNNFeatures(quick(epochs=1).fit(pixels, Y).model_).fit(pixels)
    expected = transformer.transform(pixels / 255)
    np.testing.assert_allclose(transformer.transform(pixels), expected, atol=1e-4)
    np.testing.assert_allclose(transformer.transform(pixels.astype(int)), expected, atol=1e-4)
    with pytest.raises(ValueError, match="trained on values from"):
        transformer.transform(pixels * 100.5)


def test_features_of_a_module():
    class Net(cnn.Module):
        def __init__(self):
            super().__init__(input_shape=(64,), seed=0)
            self.head, self.body = cnn.Linear(5, 2), cnn.Linear(64, 5)

        def forward(self, x):
            return self.head(cnn.tanh(self.body(x)))

    model, rows = Net(), X.reshape(-1, 64) / 16
    named, last = (CNNFeatures(model, stop=stop).fit_transform(rows) for stop in ("body", None))
    np.testing.assert_allclose(named, model.body(rows), atol=1e-6)
    np.testing.assert_allclose(last, np.tanh(named), atol=1e-5)


@pytest.mark.parametrize(("fit", "predict", "remedy"), [(1, 240, "divide"), (240, 1, "multiply")])
def test_pixels_on_the_other_scale_are_refused_but_dark_ones_are_not(fit, predict, remedy):
    classifier = quick(epochs=1).fit(X / 16 * fit, Y)
    with pytest.raises(ValueError, match=f"{remedy} by 255"):
        classifier.predict(HELD / 16 * predict)
    assert len(classifier.predict(HELD / 16 * fit / 500)) == len(HELD)


def test_the_fitted_model_takes_labels_by_value():
    x, y = np.float32(np.eye(4)).repeat(8, 0).reshape(-1, 2, 2), np.arange(1, 5).repeat(8)
    classifier = CNNClassifier(epochs=2, random_state=0).fit(x, y)
    assert cnn.Trainer(classifier.model_, cnn.SGD()).evaluate(x, y).accuracy == classifier.score(
        x, y
    )


def test_features_of_flat_colour_rows_are_those_of_the_images():
    images = np.random.default_rng(0).integers(0, 256, (20, 6, 6, 3), np.uint8)
    rows = images.reshape(20, -1)
    model = CNNClassifier((6, 6, 3), epochs=1).fit(rows, np.arange(20) % 2).model_
    features = CNNFeatures(model)
    np.testing.assert_array_equal(features.fit_transform(rows), features.fit_transform(images))
