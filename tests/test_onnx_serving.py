"""The lines in docs/onnx.md that serve an export with Pillow and ONNX Runtime alone."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.onnx_files import onnx, runtime

import cnn
from cnn.data.pictures import Picture
from cnn.data.rule import InputRule

PAGE = (Path(__file__).parent.parent / "docs" / "onnx.md").read_text()
SERVING = re.search(r"## Serving.*?```python[^\n]*\n(.*?)```", PAGE, re.DOTALL)[1]
SHAPE = (3, 12, 16)
RULES = {
    "stretch": InputRule(SHAPE, Picture("stretch", SHAPE, filter="bicubic")),
    "crop": InputRule(SHAPE, Picture("crop", SHAPE, backdrop=64)),
    "native": InputRule(SHAPE, Picture("native", SHAPE)),
    "grey": InputRule((1, 12, 16)),
    "standardised": InputRule(SHAPE, black=(-2.0, -1.0, 0.5), white=(2.0, 3.0, 1.0)),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    noise = np.random.default_rng(0).integers(0, 256, (15, 25, 4), np.uint8)
    clear = Image.fromarray(noise).resize((250, 150))
    solid, exif = clear.convert("RGB"), Image.Exif()
    exif[0x0112] = 6  # its orientation
    solid.save(folder / "turned.jpg", exif=exif)
    solid.convert("L").save(folder / "grey.jpg")
    solid.convert("CMYK").save(folder / "print.jpg")
    solid.convert("P").save(folder / "palette.png")
    solid.resize((16, 12)).save(folder / "fitting.png")
    clear.save(folder / "clear.png")
    return sorted(folder.iterdir())


def metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def test_they_are_ten_lines():
    lines = [line for line in SERVING.splitlines() if line and "import" not in line]
    assert len(lines) <= 10 and "cnn" not in SERVING


@pytest.mark.parametrize("rule", RULES)
def test_they_give_our_answers_on_raw_files(rule, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = cnn.Conv2d(None, 3, 3, 2), cnn.AdaptiveMaxPool2d(2), cnn.Flatten(), cnn.Linear(12, 3)
    model = cnn.Sequential(*layers, cnn.Softmax(1), input_shape=RULES[rule].shape, seed=0)
    model.input_rule = RULES[rule]
    cnn.onnx.export(model, "digits.onnx")
    exec(SERVING, names := {})
    for file in files:
        expected = model.predict_proba(file)[0]
        np.testing.assert_allclose(names["outputs"](file), expected, atol=1e-5, err_msg=file.name)
    assert metadata("digits.onnx")["output"] == "probabilities"


def test_an_export_holds_the_task_and_the_scale_of_arrays(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(29_450, 29_600, (32, 1, 20), np.uint16)
    model = cnn.Sequential(cnn.Conv1d(1, 2, 3), cnn.Flatten(), cnn.Linear(None, 1), seed=0)
    cnn.Trainer(model, cnn.Adam(), cnn.MSELoss()).fit(x, 100 + x[:, 0, 0] / 7, epochs=1)
    cnn.onnx.export(model, path := tmp_path / "model.onnx")
    info = metadata(path)
    seen = (x - np.array(info["preprocessing"]["offset"])) / info["preprocessing"]["scale"]
    np.testing.assert_allclose(
        runtime(path)(seen.astype("f"))[0].ravel(), model.predict(x).ravel(), 1e-5
    )
    assert (info["task"], info["preprocessing"]["divide_pixels_by"]) == ("regression", None)
    np.testing.assert_array_equal(cnn.load(path).predict(x), model.predict(x))


def test_light_ink_on_transparency_is_served_on_black(tmp_path):
    model = cnn.Sequential(cnn.Flatten(), cnn.Linear(None, 2), input_shape=SHAPE)
    model.picture = Picture("stretch", SHAPE, "light", backdrop="ink")
    cnn.onnx.export(model, path := tmp_path / "model.onnx")
    assert metadata(path)["preprocessing"]["backdrop"] == "#000000"
