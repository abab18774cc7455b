import re
import runpy

import pytest
from support.checks import ROOT


@pytest.mark.parametrize(("name", "least"), [("mnist", 96), ("by_hand", 95), ("own_layer", 92)])
def test_an_example_learns_real_mnist(name, least, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    (accuracy,) = re.findall(r"test accuracy ([\d.]+)%", capsys.readouterr().out)
    assert float(accuracy) > least
