import io

import numpy as np
import pytest
from PIL import Image
from support.datafiles import idx_bytes, samples, write, write_image

import cnn
from benchmarks.photos import photograph
from cnn.data.pictures import Picture

X = samples(5, (1, 6, 6))[0]
CLASSES = ["ant", "bee", "cat"]


def network(*last, shape=(1, 6, 6), outputs=3, **attributes):
    model = cnn.Sequential(
        cnn.Flatten(), cnn.Linear(None, outputs), *last, input_shape=shape, seed=0
    )
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def softmax(logits):
    exponentials = np.exp(logits.astype(np.float64))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def assert_answers(model, inputs, images):
    np.testing.assert_allclose(model.predict_proba(inputs), softmax(model(images)), atol=1e-4)


@pytest.mark.parametrize("classes", [None, [3, 7, 20], CLASSES, [1, "two", 3]])
def test_predict_returns_the_users_own_classes(classes):
    model = network(classes=classes)
    expected = [(classes or range(3))[index] for index in model(X).argmax(axis=1)]
    assert model.predict(X).tolist() == expected
    assert model.predict(X[:0]).shape == model.predict([]).shape == (0,)


def test_a_final_softmax_is_not_applied_twice():
    for last in ([cnn.Softmax(1)], [cnn.Sequential(cnn.Softmax(1)), cnn.Flatten()]):
        np.testing.assert_allclose(
            network(*last).predict_proba(X), softmax(network()(X)), atol=1e-6
        )


def test_one_output_is_the_chance_of_the_second_class():
    second = 1 / (1 + np.exp(-network(outputs=1)(X)))
    for model in (network(outputs=1), network(cnn.Sigmoid(), outputs=1)):
        model.classes = ["no", "yes"]
        np.testing.assert_allclose(
            model.predict_proba(X), np.hstack([1 - second, second]), atol=1e-6
        )
        assert model.predict(X).tolist() == np.where(second[:, 0] > 0.5, "yes", "no").tolist()


def test_arrays_in_the_layouts_that_people_have():
    model = network()
    for batch in (X[:, 0], X.reshape(5, 36), X.transpose(0, 2, 3, 1), list(X), (X / 255).tolist()):
        assert_answers(model, batch, X)
    for single in (X[0], X[0, 0], X[0].ravel()):
        assert_answers(model, single, X[:1])
    colour = samples(2, (3, 4, 5))[0]
    assert_answers(network(shape=(3, 4, 5)), colour.transpose(0, 2, 3, 1), colour)


def test_paths_bytes_and_pillow_images_mix_and_keep_their_order(tmp_path):
    paths = [write_image(tmp_path / f"{5 * i}.png", image[0]) for i, image in enumerate(X)]
    mixed = [paths[0], paths[1].read_bytes(), X[2], Image.fromarray(X[3, 0]), str(paths[4])]
    for inputs in (mixed, tmp_path, iter(paths), np.array([str(path) for path in paths])):
        assert_answers(network(), inputs, X)
    for single in (paths[0], Image.fromarray(X[0, 0]), io.BytesIO(paths[0].read_bytes())):
        assert_answers(network(), single, X[:1])


def test_data_files_with_or_without_labels(tmp_path):
    rows = X.reshape(5, 36)
    np.savetxt(tmp_path / "bare.csv", rows, "%d", ",")
    np.savetxt(tmp_path / "labelled.csv", np.column_stack([range(5), rows]), "%d", ",")
    np.save(tmp_path / "x.npy", X[:, 0])
    np.savez(tmp_path / "keras.npz", x_train=X[:1], y_train=[0], x_test=X, y_test=range(5))
    write(tmp_path / "no suffix", idx_bytes(X[:, 0]))
    for path in tmp_path.iterdir():
        assert_answers(network(), path, X)
    assert_answers(network(input_range=(0, 255)), tmp_path / "x.npy", X * np.float32(1))


def test_a_file_with_a_lone_image(tmp_path):
    np.save(tmp_path / "one.npy", X[0, 0])
    assert_answers(network(), tmp_path / "one.npy", X[:1])
    np.savetxt(tmp_path / "one.csv", samples(1, (28, 28))[0][0], "%d", ",")
    with pytest.raises(ValueError, match=r"one\.csv"):
        network(shape=(1, 28, 28), picture=Picture()).predict(tmp_path / "one.csv")


def test_pictures_and_data_files_are_resized_but_arrays_are_not(tmp_path):
    model = network(picture=Picture("crop", (1, 6, 6), "dark"))
    large = np.full((1, 1, 30, 40), 90, np.uint8)
    np.save(tmp_path / "large.npy", large)
    for source in (Image.fromarray(large[0, 0]).convert("RGB"), tmp_path / "large.npy"):
        assert_answers(model, source, large[..., :6, :6])
    with pytest.raises(ValueError, match="30"):
        model.predict(large)


@pytest.mark.parametrize(("low", "high"), [(0, 255), (-1, 1)])
def test_pictures_are_put_on_the_training_scale(low, high):
    model = network(input_range=(low, high))
    model.load_state_dict({key: value / high for key, value in model.state_dict().items()})
    for given in (Image.fromarray(X[0, 0]), X[:1]):
        assert_answers(model, given, low + X[:1] / 255 * (high - low))


@pytest.mark.parametrize(
    ("trained", "images", "remedy"),
    [
        ((0, 1), X * 1.0, "divide by 255"),
        ((0, 1), X // 20 * 1.0, "divide by 255"),
        ((0, 1), X / 127.5 - 1, "normalisation"),
        ((0, 255), X / 255, "multiply by 255"),
        ((-1, 1), X * 1.0, "scale it"),
        ((0, 1), X * np.nan, "NaN"),
    ],
)
def test_another_scale_is_refused_with_the_cause(trained, images, remedy):
    with pytest.raises(ValueError, match=remedy):
        network(input_range=trained).predict(images)


@pytest.mark.parametrize(
    ("trained", "images"),
    [
        ((0, 1), X // 128),
        ((0, 1), X / 25500),
        ((0, 1), X * 0.0),
        ((0, 1), X / 200 - 0.1),
        ((0, 255), X // 128 * 1.0),
        ((0, 255), X / 1000),
        ((0, 0.05), X / 255),
    ],
)
def test_dark_or_noisy_images_are_not_refused(trained, images):
    assert_answers(network(input_range=trained), images, images)


def test_a_blank_page_has_no_label():
    model = network(shape=(1, 28, 28), picture=Picture(), classes=CLASSES)
    blank, marked = Image.new("L", (90, 90), 230), Image.new("L", (90, 90), 230)
    marked.paste(20, (40, 20, 46, 70))
    labels, probabilities = model.predict([blank, marked]), model.predict_proba([blank, marked])
    assert labels[0] is None and labels[1] in CLASSES
    assert np.isnan(probabilities[0]).all() and probabilities[1].sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        (X.astype(int), TypeError, "astype"),
        (None, TypeError, "NoneType"),
        ("missing.png", FileNotFoundError, "missing.png"),
        ([X[0], b"words"], ValueError, "input 1: this is not an image"),
    ],
)
def test_wrong_inputs_are_named(inputs, error, words):
    with pytest.raises(error, match=words):
        network().predict(inputs)


def test_good_files_are_answered_and_bad_ones_named(tmp_path):
    for index, image in enumerate(X):
        write_image(tmp_path / f"{index}.png", image[0])
    write(tmp_path / "2.png", (tmp_path / "2.png").read_bytes()[:50])
    model, errors = network(), []
    answers = model.predict([tmp_path, "missing.png"], on_error=errors.append)
    assert answers.tolist() == model.predict(X[[0, 1, 3, 4]]).tolist()
    assert len(errors) == 2 and "2.png" in errors[0] and "missing.png" in errors[1]
    assert model.predict_proba(tmp_path / "2.png", on_error=len).shape == (0, 3)


def test_a_model_trained_on_mnist_reads_phone_photos():
    data = cnn.load_dataset("mnist")
    model = cnn.Sequential(
        *(cnn.Conv2d(1, 8, 5), cnn.ReLU(), cnn.MaxPool2d(2)),
        *(cnn.Conv2d(8, 16, 3), cnn.ReLU(), cnn.MaxPool2d(2)),
        *(cnn.Flatten(), cnn.Linear(None, 10)),
        seed=0,
    )
    cnn.Trainer(model, cnn.Adam(lr=0.01)).fit(
        data.train.images[:30000], data.train.labels[:30000], epochs=1, augment=[cnn.Shift(1)]
    )
    rng = np.random.default_rng(0)
    photos = [photograph(digit[0], rng, (400, 300)) for digit in data.test.images[:60]]
    assert np.mean(model.predict(photos) == data.test.labels[:60]) >= 0.95
