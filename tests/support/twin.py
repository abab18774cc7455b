"""The same layer, loss or optimiser in PyTorch, in float64."""

import contextlib

import numpy as np
import torch
from support import porting, reference
from support.checks import as_tuple, named
from torch import nn

import cnn
from cnn.reference.convolution import same_padding
from cnn.reference.normalization import along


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
        mean, std = (torch.tensor(along(1, values, x)) for values in (self.mean, self.std))
        return (x - mean) / std


class StochasticDepth(nn.Dropout):
    """PyTorch has none, and `training_like` supplies all that differs."""

    def __init__(self, p, mode):
        super().__init__(p)


def untrained(layer):
    if hasattr(layer, "source"):
        return porting.classes(layer.source, torch)[type(layer).__name__]()
    if isinstance(layer, cnn.Sequential):
        return nn.Sequential(*map(untrained, layer))
    if isinstance(layer, cnn.Residual):
        shortcut = nn.Identity() if layer.shortcut is None else untrained(layer.shortcut)
        return Residual(untrained(layer.body), shortcut)
    name = type(layer).__name__
    kind = globals().get(name) or getattr(nn, name)
    config = {key: value for key, value in layer.config().items() if key != "init"}
    if isinstance(layer, cnn.AvgPool1d):
        config.pop("divisor_override", None)
    if isinstance(layer, cnn.Upsample):  # PyTorch does not repeat a lone number in a tuple
        config = {k: v[0] if isinstance(v, tuple) and len(v) == 1 else v for k, v in config.items()}
    if config.get("padding") == "same":  # PyTorch refuses it with a stride

        def pad(_, inputs):
            ends = same_padding(
                inputs[0].shape[2:], layer.kernel_size, layer.stride, layer.dilation
            )
            mode = layer.padding_mode.replace("zeros", "constant")
            return nn.functional.pad(inputs[0], sum(reversed(ends), ()), mode)

        module = kind(**config | {"padding": 0, "padding_mode": "zeros"})
        module.register_forward_pre_hook(pad)
        return module
    return kind(**config)


def module_of(layer):
    module = untrained(layer).double()
    module.load_state_dict({key: torch.tensor(value) for key, value in layer.state_dict().items()})
    for key, parameter in module.named_parameters():
        parameter.requires_grad_(not layer.get_parameter(key).frozen)
    return module


@contextlib.contextmanager
def training_like(layer, module, inputs):
    """For one pass, `module` freezes the statistics that `layer` does, and draws its next masks."""
    masks = iter(reference.dropout_masks(layer, inputs))

    def drop(dropout, given, _):
        scale = next(masks) / (1 - dropout.p) if 0 < dropout.p < 1 else 1 - dropout.p
        return given[0] * torch.tensor(scale, dtype=torch.float64)

    with contextlib.ExitStack() as hooks:
        for name, part in module.train().named_modules():
            if isinstance(part, nn.Dropout | nn.Dropout1d | nn.Dropout2d):
                hooks.enter_context(part.register_forward_hook(drop))
            if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
                part.train(not layer.get_submodule(name).frozen)
        yield module


def passes(layer, x, dy, module=None):
    """As `checks.passes`."""
    module = module_of(layer) if module is None else module
    inputs, dy = ([torch.tensor(np.asarray(a, np.float64)) for a in as_tuple(v)] for v in (x, dy))
    inference = module.eval()(*(one.clone() for one in inputs))
    with training_like(layer, module, as_tuple(x)):
        y = module(*(one.requires_grad_().clone() for one in inputs))
    if pairs := [pair for pair in zip(as_tuple(y), dy, strict=True) if pair[0].requires_grad]:
        torch.autograd.backward(*zip(*pairs, strict=True))
    dx = tuple(torch.zeros_like(one) if one.grad is None else one.grad for one in inputs)
    results = named(inference=inference, y=y, dx=dx if len(dx) > 1 else dx[0])
    results |= {key: p.grad for key, p in module.named_parameters() if p.grad is not None}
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
