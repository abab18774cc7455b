"""Move weights from PyTorch to cnn and back, as safetensors. Needs: pip install torch."""

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

import cnn


def network(nn):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 26 * 26, 10)
    )


def compare(model, module):
    difference = np.abs(model(x) - module(torch.from_numpy(x)).detach().numpy()).max()
    print(f"the outputs differ by {difference:.1e}")
    assert difference < 1e-4


model, module = network(cnn), network(torch.nn).eval()
x = np.random.default_rng(0).random((4, 1, 28, 28), np.float32)

safetensors.torch.save_file(module.state_dict(), "from_pytorch.safetensors")
model.load_state_dict(safetensors.numpy.load_file("from_pytorch.safetensors"))
compare(model, module)

cnn.Trainer(model, cnn.SGD(lr=0.01)).step(x, [0, 1, 2, 3])
model.save("from_cnn.safetensors")
module.load_state_dict(safetensors.torch.load_file("from_cnn.safetensors"))
compare(model, module)
