"""The same layer, loss or optimiser in PyTorch, in float64."""

import numpy as np
import torch
from support import reference
from torch import nn

import cnn


class Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Normalize(nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, x):
        mean, std = (torch.tensor(reference.per_channel(v, x)) for v in (self.mean, self.std))
        return (x - mean) / std


def untrained(layer):
    if isinstance(layer, cnn.Sequential):
        return nn.Sequential(*map(untrained, layer))
    if isinstance(layer, cnn.Residual):
        shortcut = nn.Identity() if layer.shortcut is None else untrained(layer.shortcut)
        return Residual(untrained(layer.body), shortcut)
    config = {key: value for key, value in layer.config().items() if key != "init"}
    if isinstance(layer, cnn.Normalize):
        return Normalize(**config)
    if config.get("padding") == "same":  # PyTorch refuses it with a stride

        def pad(_, inputs):
            down, across = reference.conv_padding(layer, inputs[0].shape[2:])
            return nn.functional.pad(inputs[0], (*across, *down))

        module = nn.Conv2d(**config | {"padding": 0})
        module.register_forward_pre_hook(pad)
        return module
    return getattr(nn, type(layer).__name__)(**config)


def module_of(layer):
    module = untrained(layer).double()
    module.load_state_dict({key: torch.tensor(value) for key, value in layer.state_dict().items()})
    return module


def passes(layer, x, dy):
    """As `checks.passes`."""
    module = module_of(layer)
    x, dy = (torch.tensor(np.asarray(array, np.float64)) for array in (x, dy))
    inference = module.eval()(x)
    y = module.train(not layer.frozen)(x.requires_grad_())
    y.backward(dy)
    grads = {} if layer.frozen else {key: p.grad for key, p in module.named_parameters()}
    results = {"inference": inference, "y": y, "dx": x.grad} | grads
    return {key: value.detach().numpy() for key, value in results.items()}


def loss_of(loss):
    config = {
        key: torch.tensor(value, dtype=torch.float64) if isinstance(value, tuple) else value
        for key, value in loss.config().items()
    }
    return getattr(nn, type(loss).__name__)(**config)


def optimizer_of(optimizer, module):
    config = {key: value for key, value in optimizer.config().items() if key != "clip_norm"}
    return getattr(torch.optim, type(optimizer).__name__)(module.parameters(), **config)
