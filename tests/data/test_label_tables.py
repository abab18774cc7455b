import numpy as np
import pytest
from support.datafiles import assert_holds, samples, write, write_image

from cnn.data import load_dataset

X = samples(24, (5, 6))[0]
KINDS = ["cat", "dog", "emu"] * 8
AGES = [7 + 3 * index for index in range(24)]
FLAGS = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 1, 1]] * 6)


def table(header, *columns, separator=","):
    rows = [header] * bool(header) + [*zip(*columns, strict=True)]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def load(folder, text, place="images/{:03}.png", name="labels.csv", **options):
    for index, image in enumerate(X):
        write_image(folder / place.format(index, index // 12), image)
    write(folder / name, text.encode())
    return load_dataset(folder, **options)


def files(pattern="{:03}.png"):
    return [pattern.format(index, index // 12) for index in range(24)]


@pytest.mark.parametrize(
    ("place", "written"),
    [
        ("{:03}.png", "{:03}.png"),
        ("images/{:03}.png", "{:03}.png"),
        ("images/im{:03}.png", "im{:03}"),
        ("images/{:03}.png", "{}"),
        ("images/{:03}.PNG", "images/{:03}.png"),
        ("images/{:03}.png", "C:\\Users\\me\\images\\{:03}.png"),
        ("images/caf\u0065\u0301 {:03}.png", "./images/caf\u00e9 {:03}.png"),
        ("day{1}/{0:03}.png", "{0:03}.png"),
        ("{0:03}/photo.png", "{0:03}/photo.png"),
    ],
)
def test_a_table_names_images_by_name_stem_or_path(tmp_path, place, written):
    data = load(tmp_path, table(["file", "animal"], files(written), KINDS), place)
    for found in (data, load_dataset(tmp_path / "labels.csv")):
        assert_holds(found, found.train, X, KINDS)
        assert (found.task, found.train.names) == ("classification", files(place))


CLEAN = table(["file", "label"], files(), KINDS)
FORMS = {
    "no header": table([], files(), KINDS),
    "spaces": table([], files(), KINDS, separator=" "),
    "excel": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n") + ";\r\n",
    "title": "Animals, May\n\n" + CLEAN,
    "file last, with an index": table(["", "Class", "Path"], range(24), KINDS, files()),
    "notes over two lines": table(["file", "label", "note"], files(), KINDS, ['"a,\nb"'] * 24),
    "one-hot": table(
        ["filename", " cat", " dog", " emu"], files(), *np.tile(np.eye(3, dtype=int), 8)
    ),
    "remarks": table(["file", "animal", "Remarks"], files(), KINDS, ["", "", "blurred"] * 8),
    "repeated": CLEAN + CLEAN,
    "total": CLEAN + "Total,24\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_classes(tmp_path, form):
    data = load(tmp_path, FORMS[form])
    assert_holds(data, data.train, X, KINDS)


TAGS = np.array(["a", "b", "c"])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (table(["file", *TAGS], files(), *FLAGS.T), {}),
        (table(["file", *TAGS], files(), *FLAGS.T.astype(bool)), {}),
        (table(["file", *TAGS], files(), *np.array(["", "x"])[FLAGS.T]), {}),
        (table(["file", "age", *TAGS], files(), AGES, *FLAGS.T), {"target": ["A", "b, c"]}),
        (table(["file", "tags"], files(), ["; ".join(TAGS[row > 0]) for row in FLAGS]), {}),
        (table(["file", "tags"], files(), ["|".join(TAGS[row > 0]) for row in FLAGS]), {}),
        (
            table(["file", "tags"], files(), [" ".join(TAGS[row > 0]) for row in FLAGS]),
            {"task": "multilabel"},
        ),
        (
            "file,tag\n"
            + "".join(
                f"{name},{tag}\n"
                for name, row in zip(files(), FLAGS, strict=True)
                for tag in [*TAGS[row > 0]] or [""]
            ),
            {"task": "multilabel"},
        ),
    ],
    ids=range(8),
)
def test_several_labels(tmp_path, text, options):
    data = load(tmp_path, text, **options)
    assert (data.task, data.classes) == ("multilabel", ["a", "b", "c"])
    np.testing.assert_array_equal(data.train.labels, FLAGS.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("text", "options", "columns"),
    [
        (table(["file", "age"], files(), AGES), {}, {"age": AGES}),
        (table(["file", "age", "kind"], files(), AGES, KINDS), {"target": "Age"}, {"age": AGES}),
        (
            table(["file", "kg"], files(), [f"{a},5" for a in AGES], separator=";"),
            {},
            {"kg": np.add(AGES, 0.5)},
        ),
        (
            table(["id", "x", "y"], files(), np.divide(AGES, 8), np.divide(AGES, -4)),
            {},
            {"x": np.divide(AGES, 8), "y": np.divide(AGES, -4)},
        ),
        (
            table(["file", "stars"], files(), [1, 2, 3] * 8),
            {"task": "regression"},
            {"stars": [1, 2, 3] * 8},
        ),
    ],
    ids=range(5),
)
def test_numbers(tmp_path, text, options, columns):
    data = load(tmp_path, text, **options)
    assert (data.task, data.classes) == ("regression", list(columns))
    np.testing.assert_array_equal(data.train.labels.T, np.float32([*columns.values()]), strict=True)


@pytest.mark.parametrize(("title", "values"), [("label", [3, 5, 9] * 8), ("ill", [0, 1] * 12)])
def test_numbered_classes(tmp_path, title, values):
    data = load(tmp_path, table(["file", title], files(), values))
    assert_holds(data, data.train, X, values)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (table(["file", "age", "kind"], files(), AGES, KINDS), {}, "age, kind.*--target"),
        (table(["file", "stars"], files(), [1, 2, 3] * 8), {}, "--task classification or --task"),
        (table(["file", "tags"], files(), ["a", "a b", "b"] * 8), {}, "--task multilabel"),
        (table(["file", "mass"], files(), [f"{age} kg" for age in AGES]), {}, "without units"),
        (table(["file", "price"], files(), [f'"{age},250"' for age in AGES]), {}, "thousands"),
        (table(["file", "age"], files(), ["1O", *AGES[1:]]), {}, "line 2: .* not a number"),
        (CLEAN, {"target": "age"}, "no column 'age': --target takes label"),
        (CLEAN, {"task": "regression"}, "holds names"),
        (CLEAN + "000.png,dog\n", {}, "line 26 labels .*000.png again"),
        (CLEAN.replace("003.png,cat", "003.png,Cat"), {}, "line 5: .* also spelled"),
        (CLEAN.replace("003.png,cat", "003.png,cat,dog"), {}, "line 5 has more cells"),
        (CLEAN.replace("003.png,cat", '003.png,"cat'), {}, "line 5.*quotes"),
    ],
    ids=range(12),
)
def test_what_is_open_or_wrong_is_named(tmp_path, text, options, cause):
    with pytest.raises(ValueError, match=rf"labels\.csv.*{cause}"):
        load(tmp_path, text, **options)


def test_missing_files_and_unlabelled_images_are_named(tmp_path):
    text = table(["file", "age"], ["gone.png", *files()[1:]], [5, "", "NA", *AGES[3:]])
    data = load(tmp_path, text)
    assert data.train.labels[:, 0].tolist() == AGES[3:] and data.train.names[0] == "images/003.png"
    missing, unlabelled = data.notes
    assert missing.endswith(": gone.png")
    assert unlabelled.endswith(": images/000.png, images/001.png, images/002.png")


@pytest.mark.parametrize(
    ("images", "tables"),
    [("{}", "{}/_classes.csv"), ("{}_images", "{}.csv"), ("images/{}", "labels/{}_labels.csv")],
)
def test_a_table_for_each_split(tmp_path, images, tables):
    for start, split in zip((0, 6, 12), ("train", "valid", "test"), strict=True):
        for name, image in zip(files(), X[start : start + 6], strict=False):
            write_image(tmp_path / images.format(split) / name, image)
        text = table(["file", "label"], files()[:7], KINDS[:7])  # the seventh is missing
        write(tmp_path / tables.format(split), text.encode())
    write_image(tmp_path / images.format("train") / files()[6], X[6])
    data = load_dataset(tmp_path)
    assert_holds(data, data.train, X[:7], KINDS[:7])
    assert_holds(data, data.validation, X[6:12], KINDS[:6])
    assert_holds(data, data.test, X[12:18], KINDS[:6])


def test_splits_by_a_column_or_by_the_images_folders(tmp_path):
    text = table(["file", "split", "kind"], files(), ["Train"] * 12 + ["test"] * 12, KINDS)
    by_column = load(tmp_path / "a", text)
    load(tmp_path / "b", CLEAN, "part{1}/{0:03}.png")
    for old, new in (("part0", "train"), ("part1", "test")):
        (tmp_path / "b" / old).rename(tmp_path / "b" / new)
    for data in (by_column, load_dataset(tmp_path / "b")):
        assert_holds(data, data.train, X[:12], KINDS[:12])
        assert_holds(data, data.test, X[12:], KINDS[12:])


def test_a_competitions_test_table_is_passed_over(tmp_path):
    write(tmp_path / "test.csv", table(["id"], files()[12:]).encode())
    write(tmp_path / "sample_submission.csv", table(["id", "label"], files(), [0] * 24).encode())
    data = load(tmp_path, table(["id", "label"], files()[:12], KINDS[:12]), name="train.csv")
    assert data.test is None and len(data.train) == 12 and "test.csv" in data.notes[0]


def test_class_folders_stand_unless_the_table_is_plainly_the_labels(tmp_path):
    text, place = table(["file", "age"], files(), AGES), "kind{1}/{0:03}.png"
    data = load(tmp_path, text, place, "about.csv")
    assert data.classes == ["kind0", "kind1"] and "about.csv" in data.notes[0]
    assert load_dataset(tmp_path, target="age").task == "regression"
    (tmp_path / "about.csv").rename(tmp_path / "labels.csv")
    assert load_dataset(tmp_path).task == "regression"
    assert load_dataset(tmp_path, target="folder").classes == ["kind0", "kind1"]


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    write_image(tmp_path / "more images" / "003.png", X[0])
    with pytest.raises(ValueError, match=r"'003\.png' could be .* or .*: give its path"):
        load(tmp_path, CLEAN)


@pytest.mark.parametrize("title", ["name", "ID"])
def test_a_column_of_names_or_ids_that_repeat_holds_labels(tmp_path, title):
    data = load(tmp_path, table(["file", title], files(), KINDS))
    assert_holds(data, data.train, X, KINDS)


def test_a_table_still_names_images_that_were_all_converted(tmp_path):
    data = load(tmp_path, table(["file", "label"], files("{:03}.jpg"), KINDS))
    assert_holds(data, data.train, X, KINDS)


SHUFFLED = np.random.default_rng(0).permutation(24)


@pytest.mark.parametrize("header", [["", "image_id"], ["No", "id"], ["id", "Photo Nr"]])
def test_row_numbers_are_not_taken_for_the_images_names(tmp_path, header):
    kinds = [KINDS[index] for index in SHUFFLED]
    data = load(tmp_path, table([*header, "label"], range(24), SHUFFLED, kinds), "{}.png")
    assert_holds(data, data.train, X[SHUFFLED], kinds)


def test_an_id_that_names_fewer_files_than_another_column_does_not_name_them(tmp_path):
    data = load(tmp_path, table(["id", "stem", "label"], range(1, 25), range(24), KINDS), "{}.png")
    assert_holds(data, data.train, X, KINDS)


def test_two_untitled_columns_that_could_name_the_images_are_refused(tmp_path):
    with pytest.raises(ValueError, match="columns 1 and 2 could each name the images"):
        load(tmp_path, table(["Nr", "Bild", "label"], range(24), SHUFFLED, KINDS), "{}.png")


def test_a_table_beside_the_training_table_is_not_trained_on(tmp_path):
    write(tmp_path / "holdout.csv", table(["file", "label"], files()[18:], KINDS[18:]).encode())
    data = load(tmp_path, table(["file", "label"], files()[:18], KINDS[:18]), name="train.csv")
    assert_holds(data, data.train, X[:18], KINDS[:18])
    assert "6 seem held out" in data.notes[0] and "018.png" in data.notes[0]


def test_a_class_called_train_is_no_split(tmp_path):
    kinds = ["train"] * 16 + ["bus"] * 8
    for image, kind, name in zip(X, kinds, files(), strict=True):
        write_image(tmp_path / kind / name, image)
    path = write(tmp_path / "labels.csv", table(["file", "label"], files(), kinds).encode())
    assert len(load_dataset(path).train) == 24


def test_a_split_may_have_a_year(tmp_path):
    write(tmp_path / "val2017.csv", table(["file", "label"], files()[18:], KINDS[18:]).encode())
    data = load(tmp_path, table(["file", "label"], files()[:18], KINDS[:18]), name="train2017.csv")
    assert_holds(data, data.validation, X[18:], KINDS[18:])


@pytest.mark.parametrize(
    ("title", "flags", "split"),
    [("is_valid", [False, True], "validation"), ("is test", [0, 1], "test"),
     ("is_train", [1, 0], "test")],
)  # fmt: skip
def test_a_column_of_flags_may_give_the_split(tmp_path, title, flags, split):
    data = load(tmp_path, table(["file", "label", title], files(), KINDS, np.repeat(flags, 12)))
    assert_holds(data, data.train, X[:12], KINDS[:12])
    assert_holds(data, getattr(data, split), X[12:], KINDS[12:])


@pytest.mark.parametrize("titles", [["is_valid"], ["is_car", "is_train"], ["is_valid", "blurry"]])
def test_such_a_column_may_be_a_label(tmp_path, titles):
    data = load(tmp_path, table(["file", *titles], files(), *FLAGS.T[: len(titles)]))
    assert len(data.train) == 24


def test_a_row_for_each_label_keeps_labels_of_two_words(tmp_path):
    text = table(["file", "label"], files() * 2, ["stop sign"] * 24 + ["red car", "bus"] * 12)
    assert load(tmp_path, text, task="multilabel").classes == ["bus", "red car", "stop sign"]


@pytest.mark.parametrize(
    ("header", "cells", "separator", "message"),
    [
        (["tags"], ['"1,3"', "2", '"2,3"'], ",", "one class or several labels"),
        (["Preis"], ["950", "1.200", "12.525"], ";", "thousands or a fraction"),
    ],
)
def test_ambiguous_cells_are_refused(tmp_path, header, cells, separator, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, table(["file", *header], files(), cells * 8, separator=separator))


def test_titles_that_differ_only_in_case_are_two_columns(tmp_path):
    small, large = np.arange(24) + 0.5, np.arange(24) + 100.5
    text = table(["file", "d", "D"], files(), small, large)
    assert load(tmp_path, text.replace("d,D", "d,d")).classes == ["d", "d (2)"]
    assert load(tmp_path, text).classes == ["d", "D"]
    np.testing.assert_array_equal(load(tmp_path, text, target="d").train.labels[:, 0], small)


@pytest.mark.parametrize("first", ["cat", "cat;dog"])
def test_a_spreadsheets_error_is_no_class(tmp_path, first):
    data = load(tmp_path, table(["file", "label"], files(), [first, "dog", "#N/A", "N/A"] * 6))
    assert data.classes == ["cat", "dog"] and "12 without a label" in data.notes[0]


def test_a_workbook_is_to_be_saved_as_csv(tmp_path):
    with pytest.raises(ValueError, match=r"labels.xlsx .* CSV"):
        load(tmp_path, "PK", name="labels.xlsx")


@pytest.mark.parametrize(
    ("title", "cells"),
    [("Train/Test", ["Train", "Test"]), ("fold", ["training", "test"]), ("split", ["", "test"]),
     ("is_training_image", [1, 0])],
)  # fmt: skip
def test_a_column_of_splits_is_known_under_any_title(tmp_path, title, cells):
    data = load(tmp_path, table(["file", title, "label"], files(), np.repeat(cells, 12), KINDS))
    assert_holds(data, data.train, X[:12], KINDS[:12])
    assert_holds(data, data.test, X[12:], KINDS[12:])


def test_numbered_splits_are_refused(tmp_path):
    with pytest.raises(ValueError, match="'0' is none of train, val and test"):
        load(tmp_path, table(["file", "split", "label"], files(), np.arange(24) // 8, KINDS))


def test_lists_as_pandas_writes_them_are_labels(tmp_path):
    tags = ["cat", "dog's toy", "red car"]
    cells = [[tag for tag, on in zip(tags, row, strict=True) if on] for row in FLAGS]
    data = load(tmp_path, table(["file", "seen"], files(), cells, separator=";"))
    assert (data.task, data.classes) == ("multilabel", tags)
    np.testing.assert_array_equal(data.train.labels, FLAGS)


@pytest.mark.parametrize("form", ["{} kg", "${}.50", "{}%", "{}cm"])
def test_amounts_with_units_are_not_taken_for_classes(tmp_path, form):
    text = table(["file", "size"], files(), [form.format(n // 2) for n in range(24)])
    with pytest.raises(ValueError, match="without units"):
        load(tmp_path, text)
