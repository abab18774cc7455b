import numpy as np
import pytest
from support.datafiles import assert_holds, samples

from cnn.data import load_dataset, rows

X, Y = samples()
X_TEST, Y_TEST = samples(6, seed=1)


def load_pair(folder, images=X, labels=Y, **options):
    np.savez(folder / "set.npz", images=images, labels=labels)
    return load_dataset(folder / "set.npz", **options)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "Xtrain ytrain test_data test_target",
    ],
)
def test_npz_with_the_usual_names(tmp_path, save, keys):
    arrays = dict(zip(keys.split(), (X, Y, X_TEST, Y_TEST), strict=True))
    save(tmp_path / "set.npz", label_names=np.array(["a", "b", "c"]), **arrays)
    for source in (tmp_path, tmp_path / "set.npz"):
        data = load_dataset(source)
        assert_holds(data, data.train, X, Y)
        assert_holds(data, data.test, X_TEST, Y_TEST)


def test_kmnist_has_one_array_to_a_file(tmp_path):
    arrays = {"train-imgs": X, "train-labels": Y, "test-imgs": X_TEST, "test-labels": Y_TEST}
    for name, array in arrays.items():
        np.savez(tmp_path / f"kmnist-{name}.npz", array)
    data = load_dataset(tmp_path)
    assert_holds(data, data.train, X, Y)
    assert_holds(data, data.test, X_TEST, Y_TEST)


@pytest.mark.parametrize("pair", ["x_train y_train", "images labels", "X y", "data labels"])
@pytest.mark.parametrize("order", "CF")
def test_npy_is_memory_mapped(tmp_path, pair, order):
    colour = samples(shape=(5, 6, 3))[0]
    for name, array in zip(pair.split(), (np.asarray(colour, order=order), Y), strict=True):
        np.save(tmp_path / name, array)
    for source in (tmp_path, tmp_path / f"{pair.split()[0]}.npy"):
        data = load_dataset(source)
        assert isinstance(data.train.images, np.memmap) and data.test is None
        assert_holds(data, data.train, colour.transpose(0, 3, 1, 2), Y)


def test_validation_is_kept_and_an_unlabelled_test_set_is_left_out(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=Y, x_val=X_TEST, y_val=Y_TEST, x_test=X)
    data = load_dataset(tmp_path)
    assert_holds(data, data.validation, X_TEST, Y_TEST)
    assert data.test is None


@pytest.mark.parametrize(
    "stored",
    [X[:, None], X[..., None], X.reshape(12, 36), np.asfortranarray(X), X.astype(">i8"), X * 1.0],
)
def test_pixels_in_any_layout_or_type(tmp_path, stored):
    data = load_pair(tmp_path, stored)
    assert_holds(data, data.train, X, Y)


def test_other_floats_are_taken_as_they_are(tmp_path):
    data = load_pair(tmp_path, X / np.float32(255))
    assert_holds(data, data.train, X / np.float32(255), Y)
    data = load_pair(tmp_path, (X / 255).astype(np.float16))
    assert_holds(data, data.train, (X / 255).astype(np.float16).astype(np.float32), Y)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["by plane", "by pixel"])
def test_flat_colour_rows(tmp_path, axes):
    images = samples(shape=(3, 1, 1))[0] // 2 + np.arange(25, dtype=np.uint8).reshape(5, 5)
    data = load_pair(tmp_path, images.transpose(axes).reshape(12, -1))
    assert_holds(data, data.train, images, Y)


def test_a_large_conversion_goes_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES_IN_MEMORY", 100)
    data = load_pair(tmp_path, X.astype(np.int32))
    assert isinstance(data.train.images, np.memmap)
    assert_holds(data, data.train, X, Y)


@pytest.mark.parametrize(
    ("stored", "classes"),
    [
        (Y[:, None], [0, 1, 2]),
        (np.eye(3)[Y], [0, 1, 2]),
        (Y * 50.0 - 1, [-1, 49, 99]),
        (np.array([b"c2", b"C10", b"d"])[Y], ["c2", "C10", "d"]),
    ],
)
def test_labels_in_any_form(tmp_path, stored, classes):
    data = load_pair(tmp_path, labels=stored)
    assert data.classes == classes and data.train.labels.tolist() == Y.tolist()


def test_image_size_resizes_arrays_too(tmp_path):
    data = load_pair(tmp_path, np.full((12, 8, 6), 77, np.uint8), image_size=4)
    assert_holds(data, data.train, np.full((12, 4, 4), 77, np.uint8), Y)
    assert data.picture.shape == (1, 4, 4)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": X, "b": Y}, "x_train and y_train"),
        ({"x": X}, "has no labels"),
        ({"x": X, "y": np.r_[0.5, Y[1:]]}, "label 0 is 0.5"),
        ({"x": X, "y": Y.astype(object)}, "'y': it holds pickled"),
        ({"x": X * 1j, "y": Y}, "complex"),
        ({"x": X[:0], "y": Y[:0]}, "no images"),
        ({"x_train": X, "y_train": Y, "x_test": X + 0.5, "y_test": Y}, "save both in the same way"),
    ],
)
def test_wrong_contents_are_named(tmp_path, arrays, cause):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(ValueError, match=rf"set\.npz.*{cause}"):
        load_dataset(tmp_path / "set.npz")


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_download_cut_short(tmp_path, name):
    path = tmp_path / name
    (np.save if name == "x.npy" else np.savez)(path, X)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name}.*cut short"):
        load_dataset(path)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_among_only_zeros_and_ones_a_one_is_white(tmp_path, dtype):
    data = load_pair(tmp_path, (X > 127).astype(dtype))
    assert_holds(data, data.train, (X > 127).astype(np.float32), Y)
