"""The examples that need another library. Each asserts its own result."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
NEEDS = {
    "pytorch_weights": ["torch"],
    "onnx_out": ["onnx", "onnxruntime"],
    "onnx_in": ["torch", "onnxscript"],
    "scikit_learn": ["sklearn"],
}


@pytest.mark.filterwarnings("ignore::FutureWarning")  # from within PyTorch's exporter
@pytest.mark.parametrize("name", NEEDS)
def test_example_runs(name, tmp_path, monkeypatch, capsys):
    for module in NEEDS[name]:
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out
