"""`cnn.pretrained`, against timm. Only the smallest network is downloaded."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from support.networks import library, randomised, torch

import cnn
from cnn.models.pretrained import NAMES

timm = library("timm")
SMALLEST = "mobilenetv3_small_100"
PIXELS = np.random.default_rng(0).integers(256, size=(2, 3, 64, 80), dtype=np.uint8)


def write_folder(folder, name, **changes):
    """Random weights in the files that timm publishes, with a scaling that is not ImageNet's."""
    torch.manual_seed(0)
    with torch.device("meta"):
        module = timm.create_model(name, num_classes=7)
    module = randomised(module.to_empty(device="cpu")).eval()
    module.pretrained_cfg |= {"mean": [0.3, 0.5, 0.6], "std": [0.5, 0.2, 0.3]}
    config = {"architecture": name, "num_classes": 7, "pretrained_cfg": module.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config | changes))
    arrays = {key: tensor.numpy() for key, tensor in module.state_dict().items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    return module


def assert_same_logits(model, module):
    mean, std = (np.float32(module.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = module(torch.from_numpy((PIXELS / np.float32(255) - mean) / std)).detach().numpy()
    assert np.abs(model(PIXELS) - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("name", NAMES)
def test_a_family_matches_timm_and_splits_before_its_head(name, tmp_path):
    module = write_folder(tmp_path, name)
    model = cnn.pretrained(tmp_path)
    assert model.state_dict().keys() == module.state_dict().keys()
    assert_same_logits(model, module)
    head, features = model.get_submodule(model.head_name), model.up_to(model.features_name)
    logits = model(PIXELS)
    np.testing.assert_allclose(head(features(PIXELS)), logits, 0, 1e-5 * np.abs(logits).max())


def test_published_weights_match_timm_and_need_no_pytorch():
    program = f"import sys, cnn; cnn.pretrained({SMALLEST!r}); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if "could not be downloaded" in done.stderr and not os.environ.get("CI"):
        pytest.skip("this needs the network")
    assert done.returncode == 0, done.stderr
    module = timm.create_model(NAMES[SMALLEST].removeprefix("timm/"), pretrained=True)
    assert_same_logits(cnn.pretrained(SMALLEST), module.eval())


def test_classes_give_a_new_head_and_files_are_read_as_in_training(tmp_path):
    module = write_folder(tmp_path, SMALLEST)
    model, again = (cnn.pretrained(tmp_path, ["cat", "dog"], seed=1) for _ in range(2))
    np.testing.assert_equal(model.state_dict(), again.state_dict())
    np.testing.assert_array_equal(model.conv_head.weight, module.conv_head.weight.detach())
    assert cnn.pretrained(tmp_path, 5)(PIXELS).shape == (2, 5)

    picture = Image.fromarray(PIXELS[0].transpose(1, 2, 0))
    picture.save(tmp_path / "wide.png")
    seen = np.asarray(picture.resize((224, 224), Image.Resampling.BICUBIC)).transpose(2, 0, 1)
    model.save(tmp_path / "pets.safetensors")
    loaded = cnn.load(tmp_path / "pets.safetensors")
    expected = torch.tensor(model(seen[None])).softmax(1)
    np.testing.assert_allclose(loaded.predict_proba([tmp_path / "wide.png"]), expected, 1e-4)
    assert list(loaded.predict([tmp_path / "wide.png"])) == [["cat", "dog"][expected.argmax()]]


def test_without_a_network_one_line_says_how_to_give_a_folder(tmp_path):
    program = "import cnn\ntry: cnn.pretrained('resnet18')\nexcept OSError as e: exit(str(e))"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "no_proxy": "127.0.0.1"}
        environment = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path), "HF_HOME": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    (line,) = done.stderr.splitlines()
    assert b"from https://huggingface.co/timm/resnet18.a1_in1k in a folder" in line


def test_wrong_names_classes_and_files_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'resnet19' is neither a folder.*resnet18, resnet50"):
        cnn.pretrained("resnet19")
    for classes in "cat", ["cat", "cat"], [], 0:
        with pytest.raises((TypeError, ValueError), match="classes"):
            cnn.pretrained("resnet18", classes)
    for changes, message in [
        ({"architecture": "vgg11"}, "use cnn.from_torch"),
        ({"num_classes": 8}, r"classifier\.weight has shape"),
        ({"pretrained_cfg": None}, "not a config as timm writes it"),
    ]:
        write_folder(tmp_path, SMALLEST, **changes)
        with pytest.raises(ValueError, match=message):
            cnn.pretrained(tmp_path)
    write_folder(tmp_path, SMALLEST)
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(ValueError, match=r"model\.safetensors cannot be read"):
        cnn.pretrained(tmp_path)
