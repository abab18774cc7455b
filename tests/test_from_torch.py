"""`from_torch` on well-known networks, against PyTorch's outputs, gradients and training."""

import copy

import numpy as np
import pytest
from support.networks import NETWORKS, main_output, network, torch

import cnn


def batch(shape, count=4):
    return np.random.default_rng(0).standard_normal((count, *shape), np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_same_gradient(actual, expected, floor=0.0, tolerance=0.02):
    """A ReLU at nearly 0 may go either way, and so moves PyTorch's own float32 gradient by 1%."""
    error = np.linalg.norm(actual - expected.numpy())
    assert error <= tolerance * max(expected.norm().item(), floor)


def without_dropout(module):
    for part in module.modules():
        for name in {"p", "drop_prob"} & vars(part).keys():
            setattr(part, name, 0.0)
    return module


@pytest.mark.parametrize("name", NETWORKS)
def test_inference_matches_at_two_sizes_and_from_a_file(name, tmp_path):
    module, shape = network(name)
    model = cnn.from_torch(module, shape)
    assert list(model.state_dict()) == list(module.state_dict())
    x = batch(shape, 2)
    assert_close(model(x), main_output(module(torch.from_numpy(x))))

    model.save(tmp_path / "model.safetensors")
    x = batch((shape[0], *(side + 7 for side in shape[1:])), 1)
    expected = main_output(module(torch.from_numpy(x)))
    assert_close(cnn.load(tmp_path / "model.safetensors")(x), expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_and_training_match(name):
    module, shape = network(name)
    model, x = cnn.from_torch(without_dropout(module), shape), batch(shape)
    exact = copy.deepcopy(module).double().train()
    inputs = torch.from_numpy(x).double().requires_grad_()
    y = main_output(exact(inputs))
    dy = np.random.default_rng(1).standard_normal(y.shape, np.float32)
    y.backward(torch.from_numpy(dy).double())

    assert_close(model.forward(x), y)
    assert_same_gradient(model.backward(dy), inputs.grad)
    gradients = {key: parameter.grad for key, parameter in exact.named_parameters()}
    assert model.grads.keys() == gradients.keys()
    floor = 1e-3 * max(g.norm().item() for g in gradients.values())  # some cancel to zero
    tolerance = 0.1 if name == "googlenet" else 0.02  # there, PyTorch's own float32 is off by 6%
    for key, gradient in gradients.items():
        assert_same_gradient(model.grads[key], gradient, floor, tolerance)

    def loss_and_gradients():
        exact.zero_grad()
        (loss := (main_output(exact(inputs)) - torch.from_numpy(dy)).square().mean()).backward()
        return loss.item()

    loss = loss_and_gradients()
    lr = 0.01 * loss / sum(p.grad.square().sum().item() for p in exact.parameters())  # 1% a step
    trainer = cnn.Trainer(model, cnn.SGD(lr=lr, momentum=0.9), cnn.MSELoss())
    optimizer = torch.optim.SGD(exact.parameters(), lr=lr, momentum=0.9)
    for step in range(3):
        assert trainer.step(x, dy) == pytest.approx(loss_and_gradients() if step else loss, 1e-3)
        optimizer.step()
    module.load_state_dict({key: torch.tensor(v) for key, v in model.state_dict().items()})
    for key, expected in exact.state_dict().items():
        assert_close(module.state_dict()[key].numpy(), expected, 1e-3)
