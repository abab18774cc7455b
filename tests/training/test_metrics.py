import numpy as np

from cnn.training.metrics import Evaluation
from cnn.training.samples import Samples


def evaluation(classes, labels, predicted):
    samples = Samples.of(np.zeros((len(labels), 1), np.uint8), labels)
    return Evaluation("test", classes, samples, np.array(predicted))


def test_figures():
    result = evaluation(["ant", "bee", "cat"], [0, 0, 0, 1], [0, 1, 2, 1]).as_dict()
    assert result["test_accuracy"] == 0.5
    assert result["confusion_matrix"] == [[1, 1, 1], [0, 1, 0], [0, 0, 0]]
    assert result["recall"] == [1 / 3, 1.0, None]
    assert result["mistakes"] == [
        {"index": 1, "label": "ant", "predicted": "bee"},
        {"index": 2, "label": "ant", "predicted": "cat"},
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
