import gzip
import hashlib
import lzma
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.datafiles import IDX_CODES, assert_holds, idx_bytes, samples, write

from cnn.data import load_dataset
from cnn.data.idx import read_idx

TRAIN, TEST = samples(), samples(6, seed=1)
GOOD = idx_bytes(TRAIN[0])
FASHION = Path("/usr/share/datasets/fashion-mnist")


def write_set(folder, pattern="{split}-{role}-idx{rank}-ubyte.gz", test="t10k", change=None):
    for split, arrays in (("train", TRAIN), (test, TEST)):
        for role, array in zip(("images", "labels"), arrays, strict=True):
            array = change(array) if change else array
            write(
                folder / pattern.format(split=split, role=role, rank=array.ndim), idx_bytes(array)
            )


def assert_whole(data):
    assert_holds(data, data.train, *TRAIN)
    assert_holds(data, data.test, *TEST)


def test_the_bundled_mnist_is_the_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = load_dataset("mnist")
    digests = [
        hashlib.md5(idx_bytes(array)).hexdigest()[:8]
        for split in (data.train, data.test)
        for array in (split.images[:, 0], split.labels.astype(np.uint8))
    ]
    assert digests == ["6bbc9ace", "a25bea73", "2646ac64", "27ae3e4e"]
    assert data.classes == list(range(10)) and type(data.classes[0]) is int
    assert data.validation is None and data.picture.mode == "glyph"


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_holds_photos_not_glyphs():
    data = load_dataset(FASHION)
    assert np.bincount(data.train.labels).tolist() == [6000] * 10
    assert data.test.images.shape == (10000, 1, 28, 28) and data.picture.mode == "stretch"


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
@pytest.mark.parametrize("dtype", IDX_CODES)
def test_every_type_and_rank_is_read_whatever_the_suffix(tmp_path, dtype, pack):
    for shape in [(), (5,), (2, 3), (0, 4), (2, 1, 3, 2, 2)]:
        array = (np.random.default_rng(0).normal(0, 300, shape) // 1 % 120 - 3).astype(int)
        array = np.asarray(array).astype(dtype)
        (path := tmp_path / "file.gz").write_bytes(pack(idx_bytes(array)))
        np.testing.assert_array_equal(read_idx(path), array, strict=True)


def test_data_that_packs_very_well_is_read_whole(tmp_path):
    array = np.repeat(np.arange(9, dtype=np.uint8), 300_000)
    np.testing.assert_array_equal(read_idx(write(tmp_path / "a.gz", idx_bytes(array))), array)


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}-{role}-idx{rank}-ubyte",
        "{split}-{role}.idx{rank}-ubyte",
        "{split}_{role}.IDX",
        "{split}-{role}-idx{rank}-ubyte/{split}-{role}.idx{rank}-ubyte",
        "MNIST/raw/{split}-{role}-idx{rank}-ubyte.gz",
        "{split}/{role}-idx{rank}-ubyte",
    ],
)
def test_folders_as_they_are_distributed(tmp_path, pattern):
    write_set(tmp_path, pattern)
    write(tmp_path / "._train-images-idx3-ubyte", b"litter")
    assert_whole(load_dataset(tmp_path))


def test_packed_and_unpacked_copies_are_one_set(tmp_path):
    write_set(tmp_path)
    write_set(tmp_path, "{split}-{role}-idx{rank}-ubyte")
    write(tmp_path / "fashion-mnist_train.csv", b"label,pixel1")
    assert_whole(load_dataset(tmp_path))


def test_a_training_file_brings_its_set_and_a_test_file_only_its_labels(tmp_path):
    write_set(tmp_path)
    assert_whole(load_dataset(tmp_path / "train-images-idx3-ubyte.gz"))
    data = load_dataset(tmp_path / "t10k-images-idx3-ubyte.gz")
    assert_holds(data, data.train, *TEST)
    assert data.test is None


def test_qmnist_labels_are_the_first_of_eight_columns(tmp_path):
    def extend(array):
        return array if array.ndim > 1 else array[:, None] + 100 * np.arange(8, dtype=np.int32)

    write_set(tmp_path, "qmnist-{split}-{role}-idx{rank}-int.gz", "test", extend)
    write(tmp_path / "xnist-images-idx3-ubyte.xz", b"unread")
    write(tmp_path / "qmnist-train-labels.tsv.gz", b"unread")
    assert_whole(load_dataset(tmp_path))


def test_emnist_is_transposed_and_its_sets_are_chosen_by_name(tmp_path):
    for name, first in (("letters", 1), ("digits", 0)):
        write_set(
            tmp_path,
            f"emnist-{name}-{{split}}-{{role}}-idx{{rank}}-ubyte.gz",
            "test",
            lambda array, first=first: array.swapaxes(1, 2) if array.ndim > 1 else array + first,
        )
    with pytest.raises(ValueError, match=r"2 data sets.*emnist-digits, .*emnist-letters"):
        load_dataset(tmp_path)
    data = load_dataset(tmp_path / "emnist-letters")
    assert data.classes == [1, 2, 3]
    assert_holds(data, data.test, TEST[0], TEST[1] + 1)


def test_two_sets_with_the_same_file_names_are_not_mixed(tmp_path):
    write_set(tmp_path / "MNIST" / "raw")
    write_set(tmp_path / "KMNIST" / "raw")
    with pytest.raises(ValueError, match=r"2 data sets.*KMNIST"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\1\2" + GOOD[2:], "wrong magic number 0x01020803"),
        (GOOD[:9], "cut short at byte 9"),
        (GOOD[:-5], "claims 432 bytes.*ends after 427"),
        (GOOD + b"more", "more data follows"),
        (gzip.compress(GOOD)[:-40], "cut short at byte"),
        (gzip.compress(GOOD[:-5]), "ends after 427"),
        (gzip.compress(GOOD)[:-8] + bytes(8), "damaged.*CRC"),
        (gzip.compress(gzip.compress(GOOD)), "compressed twice"),
        (b"\n<!DOCTYPE html><html>404", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (idx_bytes(TRAIN[0][:-1]), "11 images but .*train-labels.* 12 labels"),
        (idx_bytes(TRAIN[1]), "does not hold images"),
        (idx_bytes(TRAIN[0][:, 1:]), "not one data set"),
        (idx_bytes(np.full((12, 6, 6), np.nan)), "image 0 holds nan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, cause):
    write_set(tmp_path)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as caught:
        load_dataset(tmp_path)
    assert "train-images-idx3-ubyte.gz" in str(caught.value)


@pytest.mark.parametrize("count", [5_000_000, 2**32 - 1])
@pytest.mark.parametrize("name", ["plain", "packed.gz"])
def test_a_false_header_is_refused_before_allocating(tmp_path, name, count):
    path = write(tmp_path / name, struct.pack(">4I", 0x803, count, 28, 28) + bytes(784))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"claims {count * 784:,} bytes"):
            read_idx(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("train-labels*", "train-images.* has no labels"),
        ("t10k-labels*", "t10k-images.* has no labels"),
        ("t10k-images*", "images that go with them are missing"),
        ("train-*", "no training set"),
        ("*", "holds no data set"),
    ],
)
def test_a_missing_file_is_noticed(tmp_path, missing, cause):
    write_set(tmp_path)
    for path in tmp_path.glob(missing):
        path.unlink()
    with pytest.raises(ValueError, match=cause):
        load_dataset(tmp_path)


def test_a_wrong_source_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_dataset(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"unpack a \.zip"):
        load_dataset(write(tmp_path / "archive.zip", b"PK\3\4 and so on"))
    with pytest.raises(TypeError, match="source"):
        load_dataset(TRAIN[0])
