import re
import runpy

import pytest
from support.checks import ROOT


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example in an empty folder, and gives what it printed and then its progress."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name):
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("name", "least"), [("mnist", 96), ("by_hand", 95), ("own_layer", 92)])
def test_an_example_learns_real_mnist(name, least, run):
    (accuracy,) = re.findall(r"test accuracy ([\d.]+)%", run(name))
    assert float(accuracy) > least


@pytest.mark.parametrize(
    ("name", "figure", "least", "most"),
    [
        ("labels", "Validation macro F1", 0.85, 1),
        ("measurements", "Validation mean absolute error", 0, 4),  # the mean alone would give 10
        ("masks", "Validation mean IoU", 0.9, 1),
        ("signals", "Test accuracy", 95, 100),
    ],
)
def test_an_example_learns_its_job(name, figure, least, most, run):
    (value,) = re.findall(rf"{figure}: (\d+\.?\d*)", run(name))
    assert least <= float(value) <= most


def test_the_example_of_photos_fine_tunes_a_pretrained_network(run):
    printed = run("photos")
    assert "fine-tuning mobilenetv3_large_100" in printed
    assert printed.startswith("['triangle' 'triangle' 'triangle' 'triangle']")
