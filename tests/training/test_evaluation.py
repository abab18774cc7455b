import json
import tracemalloc

import numpy as np
import pytest
from support.datafiles import write_image

import cnn
from cnn.training.evaluation import evaluate


def evaluation(classes, labels, predicted):
    """That of a model whose one input is the class that it will give."""
    model, places = cnn.Sequential(cnn.Linear(1, len(classes))), np.arange(len(classes))
    model.load_state_dict({"0.weight": 2.0 * places[:, None], "0.bias": -1.0 * places**2})
    model.classes = classes
    return evaluate(model, np.float32(predicted)[:, None], labels, classes=classes, split="test")


def test_figures():
    result = evaluation(["ant", "bee", "cat"], [0, 0, 0, 1], [0, 1, 2, 1]).as_dict()
    assert (result["test_accuracy"], result["balanced_accuracy"]) == (0.5, pytest.approx(2 / 3))
    assert result["confusion_matrix"] == [[1, 1, 1], [0, 1, 0], [0, 0, 0]]
    assert result["recall"] == [1 / 3, 1.0, None]
    assert [(m["index"], m["label"], m["predicted"]) for m in result["mistakes"]] == [
        (1, "ant", "bee"),
        (2, "ant", "cat"),
    ]


def test_text_has_twenty_mistakes_and_no_terminal_escapes():
    text = str(evaluation(["a", "\x1b[2J"], [0] * 30, [1] * 25 + [0] * 5))
    assert "Test accuracy: 16.67% (5 of 30)" in text
    assert len(text.split("First 20 mistakes\n")[1].splitlines()) == 21
    assert "\x1b" not in text


def test_many_classes_are_shown_as_their_commonest_confusions():
    text = str(evaluation(list(range(100)), [5, 5, 7], [9, 9, 1]))
    rows = text.split("Commonest confusions\n")[1].splitlines()
    assert [row.split() for row in rows[1:3]] == [["5", "9", "2"], ["7", "1", "1"]]


def test_memory_is_not_quadratic_in_the_classes():
    x, y = np.random.default_rng(0).random((6000, 2), np.float32), np.arange(6000)
    trainer = cnn.Trainer(cnn.Sequential(cnn.Linear(2, 6000)), cnn.SGD())
    tracemalloc.start()
    trainer.fit(x, y, validation=(x, y), progress=False)
    result = trainer.evaluate(x, y)
    assert trainer.model.predict(x).tolist() == result.records["predicted"].tolist()
    sizes = len(json.dumps(result.as_dict())), len(str(result))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2 and sizes < (200_000, 5000)


def test_mistakes_carry_their_files_and_classes_are_matched_by_name(tmp_path):
    for name, level in {"dark/a": 10, "dark/b": 20, "light/c": 240, "light/odd": 15}.items():
        write_image(tmp_path / f"{name}.png", np.full((4, 4), level, np.uint8))
    model = cnn.Sequential(cnn.AvgPool2d(4), cnn.Flatten(), cnn.Linear(1, 2), input_shape=(1, 4, 4))
    model.load_state_dict({"2.weight": [[1.0], [0.0]], "2.bias": [0, 0.5]})
    model.classes = ["light", "dark"]
    data = cnn.load_dataset(tmp_path)
    for given in (data, data.train):
        result = cnn.Trainer(model, cnn.SGD()).evaluate(given)
        (mistake,) = result.mistakes()
        assert (mistake["file"], mistake["predicted"]) == ("light/odd.png", "dark")
        assert "light/odd.png" in str(result)
