"""Weights go between cnn and the matching PyTorch module as safetensors files."""

import numpy as np
import pytest
import safetensors.numpy
from support.interop import SHAPE, assert_close, batch, layers, torch_residual, trained

import cnn

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")


@pytest.fixture
def module():
    torch.manual_seed(0)
    module = torch.nn.Sequential(*layers(torch.nn, torch_residual))
    module(torch.from_numpy(batch(8)))  # moves the running statistics
    return module.eval()


def assert_same_outputs(model, module):
    assert_close(model(batch(5)), module(torch.from_numpy(batch(5))).detach())


def test_pytorchs_file_loads_into_cnn(module, tmp_path):
    safetensors_torch.save_file(module.state_dict(), tmp_path / "weights.safetensors")
    model = cnn.Sequential(*layers(cnn, cnn.Residual))
    model.load_state_dict(safetensors.numpy.load_file(tmp_path / "weights.safetensors"))
    assert_same_outputs(model, module)
    assert list(model.state_dict()) == list(module.state_dict())
    assert model[1].num_batches_tracked == 1


def test_a_model_file_loads_into_pytorch(module, tmp_path):
    model = trained(cnn.Sequential(*layers(cnn, cnn.Residual), input_shape=SHAPE, seed=0))
    model.save(tmp_path / "model.safetensors")
    module.load_state_dict(safetensors_torch.load_file(tmp_path / "model.safetensors"), strict=True)
    assert_same_outputs(model, module)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_a_state_dict_of_tensors_loads_without_a_file(module, dtype):
    model = cnn.Sequential(*layers(cnn, cnn.Residual))
    model.load_state_dict(module.to(dtype, memory_format=torch.channels_last).state_dict())
    assert_same_outputs(model, module.float())


def test_a_mismatch_lists_keys_and_shapes_and_changes_nothing():
    model = cnn.Sequential(cnn.Conv2d(1, 4, 3), cnn.Flatten(), cnn.Linear(16, 3), seed=0)
    before = model.state_dict()
    nn = torch.nn
    other = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Linear(16, 5, bias=False))
    with pytest.raises(ValueError, match="do not match") as error:
        model.load_state_dict(other.state_dict())
    for problem in (
        "2.bias (3,) is missing",
        "1.running_mean (4,) is not expected",
        "2.weight has shape (5, 16) instead of (3, 16)",
    ):
        assert problem in str(error.value)
    np.testing.assert_equal(model.state_dict(), before)


def test_loading_bare_weights_as_a_model_says_what_to_do(module, tmp_path):
    safetensors_torch.save_file(module.state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="load_state_dict"):
        cnn.load(tmp_path / "weights.safetensors")
