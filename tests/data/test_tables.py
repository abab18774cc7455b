import numpy as np
import pytest
from support.datafiles import assert_holds, samples, write

from cnn.data import csvfile, load_dataset, tables

X, Y = samples(shape=(4, 4))
X[:, 0, 0] = 0
PIXELS = [f"pixel{index}" for index in range(16)]
ROWS = [[label, *image.ravel()] for label, image in zip(Y, X, strict=True)]
KAGGLE = [["label", *PIXELS], *ROWS]


def text(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def load(folder, content, name="train.csv"):
    content = content.encode() if isinstance(content, str) else content
    return load_dataset(write(folder / name, content))


def changed(line, column, value):
    rows = [list(row) for row in KAGGLE]
    rows[line - 1][column - 1] = value
    return text(rows)


def indexed(rows, title):
    return [[index - 1 if index else title, *row] for index, row in enumerate(rows)]


FORMS = {
    "kaggle": text(KAGGLE),
    "no header": text(ROWS),
    "rows by columns": text([["Label", *(f"{r}x{c}" for r in "1234" for c in "1234")], *ROWS]),
    "excel": "\ufeffsep=;\r\n" + text(KAGGLE, ";", "\r\n") + ";;;;\r\n",
    "old mac": text(KAGGLE, end="\r"),
    "tabs": text(KAGGLE, "\t"),
    "spaces": text(KAGGLE, "  "),
    "padded": text(KAGGLE, " , "),
    "quoted": text([[f'"{cell}"' for cell in row] for row in KAGGLE]),
    "trailing separators": text(KAGGLE, end=",,\n"),
    "title and empty rows": "Digits, 2024\n\n" + text(KAGGLE, end="\n\n"),
    "decimal commas": text([[f"{cell},0" for cell in row] for row in ROWS], ";"),
    "savetxt": "# " + text(KAGGLE[:1]) + text([[f"{cell:.18e}" for cell in row] for row in ROWS]),
    "pandas index": text(indexed(KAGGLE, "")),
    "pandas index twice": text(indexed(indexed(KAGGLE, "Unnamed: 0"), "")),
    "pandas index, no header": text(indexed(KAGGLE, "")[1:]),
    "pandas column numbers": text([range(17), *ROWS]),
    "pandas numbers and index": text(indexed([["label", *range(16)], *ROWS], "")),
    "label last": text([[*row[1:], row[0]] for row in KAGGLE]),
    "label last, no header": text([[*row[1:], row[0]] for row in ROWS]),
    "label by another name": text([["species", *PIXELS], *ROWS]),
    "columns reversed": text([row[::-1] for row in indexed(KAGGLE, "")]),
    "extra column": text([[*KAGGLE[0], "usage"], *([*row, "public"] for row in ROWS)]),
    "units row": text([KAGGLE[0], ["", *["grey"] * 16], *ROWS]),
    "two files joined": text(KAGGLE[:5]) + text(KAGGLE[:1] + ROWS[4:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_data(tmp_path, monkeypatch, form):
    monkeypatch.setattr(tables, "_BLOCK_CELLS", 100)
    data = load(tmp_path, FORMS[form])
    assert_holds(data, data.train, X, Y)
    assert type(data.classes[0]) is int and data.test is None


def test_fractions_stay_floats_and_names_are_classes(tmp_path):
    names = np.array(['"big, bad"', "dög", "do\u0308g", "A", "a", "7"] * 2)
    rows = [[name, *image.ravel() / 256] for name, image in zip(names, X, strict=True)]
    data = load(tmp_path, text(rows), "set.csv.gz")
    assert_holds(data, data.train, X / np.float32(256), ["big, bad", "dög", "dög", *"Aa7"] * 2)


def test_a_competitions_folder(tmp_path):
    write(tmp_path / "train.csv", text(KAGGLE).encode())
    write(tmp_path / "test.csv", text(indexed([row[1:] for row in KAGGLE], "id")).encode())
    write(tmp_path / "sample_submission.csv", b"ImageId,Label\n1,0\n")
    assert load_dataset(tmp_path).test is None
    write(tmp_path / "test.csv", text(KAGGLE[:3]).encode())
    data = load_dataset(tmp_path)
    assert_holds(data, data.test, X[:2], Y[:2])


def test_tables_in_folders_of_their_own_names(tmp_path):
    for name, rows in (("signs_train", KAGGLE), ("signs_test", KAGGLE[:3])):
        write(tmp_path / name / f"{name}.csv", text(rows).encode())
    data = load_dataset(tmp_path)
    assert (len(data.train), len(data.test)) == (12, 2)


def test_emnist_tables_are_transposed_too(tmp_path):
    data = load(tmp_path, text(ROWS), "emnist-digits-train.csv")
    assert_holds(data, data.train, X.swapaxes(1, 2), Y)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (text(KAGGLE)[:-12], "line 13 ends at column 1[345].*ragged"),
        (text([ROWS[0][:5], *ROWS]), "line 1 ends at column 5"),
        (changed(4, 3, "1,2"), "line 4 ends at column 18"),
        (changed(2, 3, "x"), "line 2, column 3: 'x'"),
        (changed(5, 6, ""), "line 5, column 6: ''"),
        (changed(5, 6, "nan"), "line 5, column 6: 'nan'"),
        (changed(3, 1, ""), "line 3: the label '' is missing"),
        (changed(3, 1, "#DIV/0!"), "line 3: .* is missing"),
        (changed(3, 1, "one"), "line 3: .* is not a number"),
        (changed(3, 1, "1.5"), "label 1 is 1.5.* whole number"),
        (text([["cat", *X[0].flat], ["Cat", *X[1].flat]]), "line 2: .* also spelled 'cat'"),
        (text([["dög", *X[0].flat]]).encode("cp1252"), "line 1: .* UTF-8"),
        (text(KAGGLE).encode("utf-16"), "UTF-8"),
        (text(KAGGLE[:1]), "no row of numbers"),
        (text(row[:-2] for row in KAGGLE), "14 columns of pixels"),
        (text(row[1:] for row in KAGGLE), "has no labels"),
        ("<html>Sign in</html>", "web page"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_bad_table_is_named_with_the_place_and_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=rf"train\.csv.*{cause}"):
        load(tmp_path, content)


@pytest.mark.parametrize("limit", ["MAX_LINE", "MAX_BYTES"])
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(csvfile if limit == "MAX_LINE" else tables, limit, 100)
    with pytest.raises(ValueError, match="limit"):
        load(tmp_path, text(KAGGLE))


def test_an_image_in_one_cell_is_not_read_as_decimal_commas(tmp_path):
    (tmp_path / "faces.csv").write_text("emotion,pixels\n3,70 80 82 72\n0,151 150 147 155\n")
    with pytest.raises(ValueError, match="give each pixel a column"):
        load_dataset(tmp_path / "faces.csv")


@pytest.mark.parametrize("labels", [Y, np.array(["a", "b", "c"])[Y]], ids=["numbers", "names"])
@pytest.mark.parametrize(
    "footer",
    [
        [["Total", *X.sum(axis=0).flat]],
        [["Summe", *X.sum(axis=0).flat]],
        [["", *X.sum(axis=0).flat]],
        [[12, *X.sum(axis=0).flat]],
        [["TOTAL:", *X.sum(axis=0).flat], ["Average", *X.mean(axis=0).flat]],
    ],
)
def test_a_row_of_totals_is_no_sample(tmp_path, labels, footer):
    rows = [[label, *image.flat] for label, image in zip(labels, X, strict=True)]
    data = load(tmp_path, text([KAGGLE[0], *rows, *footer]))
    assert_holds(data, data.train, X, labels)
    assert "line 14 sums up" in data.notes[0]


def test_only_emnists_own_names_are_transposed(tmp_path):
    data = load(tmp_path, text(ROWS), "emnist_upright.csv")
    assert_holds(data, data.train, X, Y)


def test_what_is_plainly_a_split_is_used_and_the_rest_is_named(tmp_path):
    write(tmp_path / "digits_train_100.csv", text(KAGGLE).encode())
    write(tmp_path / "digits_test_10.csv", text(KAGGLE[:3]).encode())
    write(tmp_path / "letters_test.csv", text(KAGGLE[:4]).encode())
    data = load_dataset(tmp_path)
    assert_holds(data, data.test, X[:2], Y[:2])
    assert data.notes == [f"passed over: {tmp_path / 'letters_test.csv'}"]


def test_target_names_the_label(tmp_path):
    rows = [["writer", "shape", *PIXELS], *([9, *row] for row in ROWS)]
    with pytest.raises(ValueError, match="'writer', 'shape' is the label: give --target"):
        load(tmp_path, text(rows))
    data = load_dataset(tmp_path, target="Shape")
    assert_holds(data, data.train, X, Y)
