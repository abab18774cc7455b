import numpy as np
import pytest
from support.datafiles import seen

from cnn.data import load_dataset

ROWS = np.random.default_rng(0).normal(40, 3, (12, 30)).astype(np.float32)
LABELS = np.array([-1, 1] * 6)


@pytest.mark.parametrize(
    ("suffix", "separator", "label_last"),
    [("txt", "  ", False), ("tsv", "\t", False), ("txt", ",", False), ("csv", ",", True)],
)
def test_rows_with_a_label(tmp_path, suffix, separator, label_last):
    table = np.column_stack([ROWS, LABELS] if label_last else [LABELS, ROWS])
    np.savetxt(tmp_path / f"Gun_TRAIN.{suffix}", table, delimiter=separator)
    np.savetxt(test := tmp_path / f"Gun_TEST.{suffix}", table[:5], delimiter=separator)
    (tmp_path / "Gun.txt").write_text("What this set is.")
    with pytest.raises(ValueError, match="--preset signals"):
        load_dataset(tmp_path)
    data = load_dataset(tmp_path, signals=True)
    np.testing.assert_array_equal(data.train.images, ROWS[:, None], strict=True)
    assert data.classes == [-1, 1] and data.test.labels.tolist() == [0, 1, 0, 1, 0]
    np.testing.assert_array_equal(load_dataset(test, rule=data.rule).train.images, ROWS[:5, None])

    np.savetxt(tmp_path / "short.csv", ROWS[:5, :20], delimiter=",")
    with pytest.raises(ValueError, match="20 columns of values, but the model takes 30"):
        seen(data.rule, tmp_path / "short.csv")

    np.savetxt(tmp_path / "new.csv", ROWS[:5], delimiter=",")
    np.save(tmp_path / "new.npy", ROWS[:5])
    expected = (ROWS[:5, None] - ROWS.mean()) / ROWS.std()
    for form in (
        test,
        tmp_path,
        tmp_path / "new.csv",
        tmp_path / "new.npy",
        ROWS[:5],
        list(ROWS[:5]),
    ):
        np.testing.assert_allclose(seen(data.rule, form), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.int16, np.uint8])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)], ids=["channels first", "channels last"])
def test_each_channel_of_an_array_is_standardised(tmp_path, axes, dtype):
    signals = np.stack([ROWS, ROWS * 4 - 90, ROWS * 0], axis=1).astype(dtype)
    np.savez(tmp_path / "set.npz", x=signals.transpose(axes), y=LABELS)
    data = load_dataset(tmp_path, signals=True)
    np.testing.assert_array_equal(data.train.images, signals)
    values = seen(data.rule, signals.transpose(axes))
    np.testing.assert_allclose(values.mean(axis=(0, 2)), 0, atol=1e-5)
    np.testing.assert_allclose(values.std(axis=(0, 2)), [1, 1, 0], atol=1e-5)


def test_rows_may_be_labelled_with_amounts(tmp_path):
    np.savetxt(tmp_path / "set.csv", np.column_stack([ROWS[:, 0] / 7, ROWS]), delimiter=",")
    data = load_dataset(tmp_path, signals=True)
    assert data.task == "regression"
    np.testing.assert_allclose(data.train.labels, ROWS[:, :1] / 7)


def load_table(folder, header, *columns, **options):
    rows = [header] * bool(header) + np.column_stack(columns).tolist()
    (folder / "set.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return load_dataset(folder, signals=True, **options)


@pytest.mark.parametrize(
    "titles",
    [
        [f"gyro{i}" for i in range(20)] + [f"acc{i}" for i in range(10)],
        [f"t{i}" for i in range(-8, 22)],
        list(range(400, 460, 2)),
        list(range(4000, 3880, -4)),
    ],
    ids=["two sensors", "before a trigger", "wavelengths", "wavenumbers"],
)
@pytest.mark.parametrize("target", ["class", "wood"])
def test_a_signal_keeps_all_its_columns_in_order(tmp_path, titles, target):
    data = load_table(tmp_path, [target, *titles], np.where(LABELS > 0, "oak", "ash"), ROWS)
    np.testing.assert_array_equal(data.train.images[:, 0], ROWS)
    assert data.classes == ["ash", "oak"]


def test_a_column_that_is_no_part_of_the_signal_is_left_out_and_named(tmp_path):
    titles = ["subject", "label", *(f"{axis}{i}" for axis in "xyz" for i in range(10))]
    data = load_table(tmp_path, titles, np.arange(12), LABELS, ROWS)
    np.testing.assert_array_equal(data.train.images[:, 0], ROWS)
    assert "subject" in data.notes[0]


def test_other_targets_are_no_part_of_the_signal(tmp_path):
    titles = [*(f"t{i}" for i in range(30)), "y1", "y2", "y3"]
    data = load_table(tmp_path, titles, ROWS, ROWS[:, :3] / 7, target="y1")
    np.testing.assert_array_equal(data.train.images[:, 0], ROWS)


def test_a_rising_signal_in_the_first_row_is_no_header(tmp_path):
    rows = np.vstack([np.arange(30), ROWS[1:]])
    assert len(load_table(tmp_path, [], np.where(LABELS > 0, "noise", "ramp"), rows).train) == 12


def test_row_numbers_before_the_labels_are_left_out(tmp_path):
    data = load_table(tmp_path, [], np.arange(12), LABELS, ROWS)
    assert data.classes == [-1, 1] and data.train.images.shape == (12, 1, 30)


def test_whole_numbers_after_fractions_are_the_labels(tmp_path):
    data = load_table(tmp_path, [], ROWS, [10, 20, 50] * 4, task="classification")
    assert data.classes == [10, 20, 50]


@pytest.mark.parametrize("label_last", [False, True])
@pytest.mark.parametrize("index", [np.arange(12), np.arange(1, 13), np.arange(12) * 7 % 50])
def test_an_index_without_a_header_is_no_part_of_the_signal(tmp_path, index, label_last):
    table = np.column_stack([index, ROWS, LABELS] if label_last else [index, LABELS, ROWS])
    np.savetxt(path := tmp_path / "rows.csv", table, delimiter=",")
    data = load_dataset(path, signals=True)
    np.testing.assert_array_equal(data.train.images, ROWS[:, None])
    assert data.classes == [-1, 1]


def save_titled(path, titles, table):
    np.savetxt(path, table, delimiter=",", header=",".join(titles), comments="")
    return path


def test_the_first_of_a_numbered_run_is_not_taken_for_the_target(tmp_path):
    path = save_titled(tmp_path / "rows.csv", [f"t{i}" for i in range(30)], ROWS)
    with pytest.raises(ValueError, match="has no labels"):
        load_dataset(path, signals=True)
    assert load_dataset(path, signals=True, target="t0").task == "regression"


def test_runs_of_columns_are_read_in_the_order_of_the_training_table(tmp_path):
    titles = np.array([*(f"{axis}{i}" for axis in ("gy", "ax") for i in range(15)), "label"])
    table, order = np.column_stack([ROWS, LABELS]), np.roll(np.arange(31), 16)
    save_titled(tmp_path / "train.csv", titles, table)
    test = save_titled(tmp_path / "test.csv", titles[order], table[:, order])
    data = load_dataset(tmp_path, signals=True)
    rule = type(data.rule).from_config(data.rule.to_config())
    for split in data.train, data.test, load_dataset(test, rule=rule).train:
        np.testing.assert_array_equal(split.images, ROWS[:, None])
    np.testing.assert_array_equal(seen(rule, test), seen(rule, ROWS))
