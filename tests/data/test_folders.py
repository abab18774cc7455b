import re

import numpy as np
import pytest
from support.datafiles import assert_holds, samples, write, write_image

from cnn.data import load_dataset
from cnn.data.pictures import Picture


def write_classes(folder, classes=("cat", "dog"), shape=(6, 8), seed=0):
    """Two images of each class, and what loading them should give."""
    images = samples(2 * len(classes), shape, seed)[0]
    labels = [name for name in classes for _ in range(2)]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        write_image(folder / label / ("img9.PNG", "img10.bmp")[index % 2], image)
    return images.transpose(0, 3, 1, 2) if len(shape) == 3 else images, labels


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3)])
@pytest.mark.parametrize("inside", ["", "archive/pets", "train", "train/train"])
def test_small_images_stay_as_they_are(tmp_path, shape, inside):
    expected = write_classes(tmp_path / inside, shape=shape)
    data = load_dataset(tmp_path)
    assert_holds(data, data.train, *expected)
    assert data.test is None and data.picture.shape == data.train.images.shape[1:]


@pytest.mark.parametrize(
    "names", ["train val test", "Training Validation Testing", "trainset valset testset"]
)
def test_splits(tmp_path, names):
    expected = [write_classes(tmp_path / n, seed=i) for i, n in enumerate(names.split())]
    data = load_dataset(tmp_path)
    for split, wanted in zip((data.train, data.validation, data.test), expected, strict=True):
        assert_holds(data, split, *wanted)


def test_a_test_folder_may_lack_classes_but_not_add_one(tmp_path):
    write_classes(tmp_path / "train")
    write_image(tmp_path / "test" / "1.png", samples()[0][0])
    assert load_dataset(tmp_path).test is None
    write_classes(tmp_path / "test", ["dog"])
    assert load_dataset(tmp_path).test.labels.tolist() == [1, 1]
    write_classes(tmp_path / "test", ["cats"])
    with pytest.raises(ValueError, match="class 'cats'"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "classes",
    [
        ["1", "2", "10"],
        ["apple", "Banana", "c2", "c10"],
        ["bus", "car", "train"],
        ["invalid", "valid"],
    ],
)
def test_classes_come_in_the_order_that_a_person_expects(tmp_path, classes):
    expected = write_classes(tmp_path, classes)
    data = load_dataset(tmp_path)
    assert data.classes == classes
    assert_holds(data, data.train, *expected)


def test_litter_is_ignored(tmp_path):
    expected = write_classes(tmp_path)
    for name in (".DS_Store", "cat/._img9.PNG", "cat/Thumbs.db", "dog/notes.txt", "labels.csv"):
        write(tmp_path / name, b"litter")
    for folder in ("__MACOSX/cat", ".ipynb_checkpoints", "cat/.ipynb_checkpoints", "dog/@eaDir"):
        write_image(tmp_path / folder / "copy.png", expected[0][0])
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    data = load_dataset(tmp_path)
    assert_holds(data, data.train, *expected)
    assert data.classes == ["cat", "dog"]


@pytest.mark.parametrize(("image_size", "side"), [(None, 64), (16, 16)])
def test_mixed_images_are_resized_whole(tmp_path, image_size, side):
    wide = np.zeros((90, 160, 3), np.uint8)
    wide[:, :20] = (200, 40, 90)  # a centre crop would lose this
    write_image(tmp_path / "a" / "small.png", np.full((5, 5), 60, np.uint8))
    write_image(tmp_path / "b" / "wide.jpg", wide, quality=95)
    write_image(tmp_path / "b" / "deeper" / "no suffix", wide.swapaxes(0, 1), format="png")
    data = load_dataset(tmp_path, image_size=image_size)
    assert data.picture == Picture("stretch", (3, side, side), "dark")
    assert data.train.names == ["a/small.png", "b/wide.jpg", "b/deeper/no suffix"]
    small, left, top = data.train.images.astype(int)
    assert (small == 60).all() and left[:, :, side // 4 :].max() <= 6
    assert np.abs(np.stack([left[:, :, 0].T, top[:, 0].T]) - (200, 40, 90)).max() <= 6


def test_a_saved_rule_decides_the_shape(tmp_path):
    write_classes(tmp_path, shape=(6, 8, 3))
    rule = Picture("crop", (1, 5, 4), "dark")
    data = load_dataset(tmp_path, picture=rule)
    assert data.train.images.shape == (4, 1, 5, 4) and data.picture == rule
    with pytest.raises(ValueError, match="image_size is 9"):
        load_dataset(tmp_path, picture=rule, image_size=9)
    with pytest.raises(ValueError, match="image_size must be"):
        load_dataset(tmp_path, image_size=0)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.png", None, "cut short"),
        ("a.jpg", b"", "empty"),
        ("a.jpg", b"<html>Forbidden", "web page"),
        ("a.png", b"some words", "not an image"),
        ("a.CR2", b"raw", "convert it to JPEG"),
    ],
)
def test_an_unreadable_image_is_skipped_and_named(tmp_path, name, content, cause):
    expected = write_classes(tmp_path)
    whole = (tmp_path / "cat" / "img9.PNG").read_bytes()
    write(tmp_path / "dog" / name, whole[:-40] if content is None else content)
    data = load_dataset(tmp_path)
    assert_holds(data, data.train, *expected)
    [note] = data.notes
    assert re.search(f"dog.{name}: .*{cause}", note)
    write(tmp_path / "cat" / "b.png", b"")
    with pytest.raises(ValueError, match="2 of 6 images cannot be read"):
        load_dataset(tmp_path)


def test_images_without_classes_are_explained(tmp_path):
    write_classes(tmp_path)
    with pytest.raises(ValueError, match="a subfolder of images for each class"):
        load_dataset(tmp_path / "cat")


@pytest.mark.parametrize(
    "folders",
    [
        "cat dog test/cat test/dog",
        "cat dog Test",
        "val/cat val/dog test/cat test/dog",
        "cat/train cat/test dog/train dog/test",
    ],
)
def test_a_split_is_never_taken_for_a_class(tmp_path, folders):
    write_classes(tmp_path, folders.split())
    with pytest.raises(ValueError, match="train/CLASS/ and test/CLASS/"):
        load_dataset(tmp_path)
