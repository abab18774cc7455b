import multiprocessing
import os
import threading

import numpy as np
import pytest
from support.datafiles import samples, write_image

from cnn.data import load_dataset, progress, rows
from cnn.data.copies import find_copies, fingerprints
from cnn.data.rows import DataChangedError, guarded

X, Y = samples(40, (9, 11, 3))


@pytest.fixture(params=[0, 1 << 20], ids=["larger than memory", "small"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES_IN_MEMORY", request.param)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", Y)
    os.utime(tmp_path / "x.npy", (0, 0))
    return tmp_path / "x.npy"


@pytest.mark.parametrize(
    "view",
    [
        np.asarray,
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x[5:33:2, 1:, ::3, 1],
        lambda x: x[::-1],
        lambda x: x.T,
        lambda x: x[:, 2, 3, 1],
    ],
)
def test_the_rows_of_any_view_of_a_map(path, view):
    reader, expected = guarded(view(np.load(path, "r"))), view(X)
    assert isinstance(reader, rows.FileRows) and reader.shape == expected.shape
    for index in (slice(None), slice(1, 3), slice(0, 0), slice(0, 9, 2), np.array([2, 0, 2]), -1):
        np.testing.assert_array_equal(reader[index], expected[index], strict=True)


def replace(path):
    np.save(path.with_name("new.npy"), X[::-1])
    os.replace(path.with_name("new.npy"), path)


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize(
    "change", [lambda path: np.save(path, X[::-1]), lambda path: os.truncate(path, 0), replace]
)
def test_a_file_that_changes_is_an_error_and_no_signal(path, change, ours):
    images = load_dataset(path).train.images if ours else np.load(path, "r")
    reader = guarded(images[3:])
    assert len(reader[:2]) == 2
    change(path)
    with pytest.raises(DataChangedError, match=r"x\.npy changed"):
        reader[np.array([30, 1])]
    if ours:
        with pytest.raises(DataChangedError):
            next(rows.blocks(images))


def test_a_file_that_only_moves_is_still_read(path):
    reader = guarded(np.load(path, "r"))
    path.rename(path.with_name("moved.npy"))
    np.testing.assert_array_equal(reader[:], X)


def test_a_large_folder_goes_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES_IN_MEMORY", 100)
    for index, image in enumerate(X):
        write_image(tmp_path / "ab"[index // 20] / f"{index}.png", image)
    (tmp_path / "a" / "bad.png").touch()
    images = load_dataset(tmp_path).train.images
    assert isinstance(images, np.memmap)
    np.testing.assert_array_equal(guarded(images)[:], X.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_copies_are_found_and_nothing_else(dtype):
    order = np.random.default_rng(0).integers(0, 40, 120)
    expected = [order.tolist().index(row) for row in order]
    assert find_copies(fingerprints(X.astype(dtype)[order])).tolist() == expected
    # Sparse images that differ only in a value's top bit are the hardest for a sum to tell apart.
    dots = (np.eye(64) * (128 if dtype == np.uint8 else -1)).astype(dtype)
    pairs = np.array([dots[i] + dots[j] for i in range(64) for j in range(i)])
    for images in (dots, pairs, np.where(pairs == 0, 1, pairs).astype(dtype)):
        assert find_copies(fingerprints(images)).tolist() == list(range(len(images)))


def test_groups_and_copies_join():
    firsts = find_copies(fingerprints(X[[0, 1, 1, 2, 3, 4]]), np.array([7, 7, 8, 8, 9, 9]))
    assert firsts.tolist() == [0, 0, 0, 0, 4, 4]


def test_copies_across_splits_and_labels_are_reported(tmp_path):
    files = {"train/a/0": 0, "train/a/1": 0, "train/a/2": 1, "train/b/3": 1, "train/b/4": 2}
    for name, index in (files | {"test/a/5": 3, "test/b/6": 2}).items():
        write_image(tmp_path / f"{name}.png", X[index])
    labels, splits = load_dataset(tmp_path).copy_notes()
    assert labels.endswith("other labels: train/b/3.png = train/a/2.png")
    assert splits.startswith("1 of the test") and splits.endswith("test/b/6.png = train/b/4.png")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_progress_bar_shares_no_lock_across_a_fork():
    def held_for_good():
        progress.bar(disable=True).get_lock().acquire()
        os._exit(0)

    held, release = threading.Event(), threading.Event()

    def hold():
        with progress.bar(disable=True).get_lock():
            held.set()
            release.wait()

    (holder := threading.Thread(target=hold)).start()
    held.wait()
    (child := multiprocessing.get_context("fork").Process(target=held_for_good)).start()
    child.join(20)
    child.kill()
    release.set()
    holder.join()
    assert child.exitcode == 0
    lock = type(progress.bar(disable=True)).get_lock()
    assert lock.acquire(timeout=5)
    lock.release()
