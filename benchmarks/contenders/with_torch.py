"""PyTorch: eager in either memory format, or through `torch.compile`."""

from typing import Any

import torch
from torch import nn

from benchmarks.contenders import LR, MOMENTUM, WEIGHT_DECAY, Call, Case
from benchmarks.networks import Layer

torch.set_flush_denormal(True)  # as cnn and JAX do; its threads start later and inherit it


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x))


def _chain(layers: list[Layer]) -> nn.Sequential:
    modules = []
    for layer in layers:
        if layer.kind == "Residual":
            modules.append(Residual(**{k: _chain(part) for k, part in layer.branches.items()}))
        elif layer.kind == "ReLU":
            modules.append(nn.ReLU(inplace=bool(modules)))  # never over the caller's input
        else:
            modules.append(getattr(nn, layer.kind)(**layer.options))
    return nn.Sequential(*modules)


def _build(case: Case, channels_last: bool) -> nn.Sequential:
    """Weights in channels-last order make each convolution give its output in that order."""
    model = _chain(case.network.layers)
    model.load_state_dict({k: torch.from_numpy(v) for k, v in case.network.state_dict().items()})
    return model.to(memory_format=torch.channels_last) if channels_last else model


def _compile(function: Any, **options: bool) -> Any:
    torch.compiler.reset()  # or earlier networks' guards are checked first on every call
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def train(case: Case, channels_last: bool = False, compiled: bool = False) -> Call:
    model, x, labels = _build(case, channels_last), case.x(), case.labels()
    optimizer = torch.optim.SGD(
        model.parameters(), lr=LR, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True
    )

    def loss_of(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(x), labels)

    forward = _compile(loss_of) if compiled else loss_of

    def step() -> Any:
        optimizer.zero_grad()
        loss = forward(torch.from_numpy(x), torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def infer(case: Case, channels_last: bool = False, compiled: bool = False) -> Call:
    model, x = _build(case, channels_last).eval(), case.x()
    if compiled:
        model = _compile(model, freezing=True)  # folds batch norm and packs the weights

    def call() -> Any:
        with torch.inference_mode():
            return model(torch.from_numpy(x)).numpy()

    return call


def passes(case: Case, channels_last: bool = False) -> Call:
    layer = _build(case, channels_last)[0]
    x, dy = torch.from_numpy(case.x()).requires_grad_(), torch.from_numpy(case.dy())
    inputs = [x, *(parameter for _, parameter in sorted(layer.named_parameters()))]

    def call() -> Any:
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return call
