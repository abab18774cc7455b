"""PyTorch: eager in either memory format, or through `torch.compile`. bfloat16 is autocast."""

import warnings
from typing import Any

import torch
from torch import nn

from benchmarks import torch_networks
from benchmarks.contenders import MOMENTUM, WEIGHT_DECAY, Call, Case
from benchmarks.networks import Imported, Layer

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


def _build(case: Case, channels_last: bool) -> nn.Module:
    """Weights in channels-last order make each convolution give its output in that order."""
    if isinstance(case.network, Imported):
        model = torch_networks.build(case.network.name)
    else:
        model = _chain(case.network.layers)
        model.load_state_dict({k: torch.tensor(v) for k, v in case.network.state_dict().items()})
    return model.to(memory_format=torch.channels_last) if channels_last else model


def export(network: Imported) -> None:
    """Writes the file that ONNX Runtime and OpenVINO read, unless it is there."""
    from benchmarks.contenders.onnx_graph import exported

    if (path := exported(network)).exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    module, x = torch_networks.build(network.name).eval(), torch.zeros(1, *network.input_shape)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), unfinished := path.with_suffix(".part"), **options)
    unfinished.replace(path)


def _forward(model: nn.Module, bfloat16: bool) -> Any:
    def forward(x: torch.Tensor) -> torch.Tensor:
        return torch_networks.main_output(model(x))

    def mixed(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return forward(x).float()

    return mixed if bfloat16 else forward


def _compile(function: Any, **options: bool) -> Any:
    torch.compiler.reset()  # or earlier networks' guards are checked first on every call
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def train(
    case: Case, channels_last: bool = False, compiled: bool = False, bfloat16: bool = False
) -> Call:
    model, x, targets = _build(case, channels_last), case.x(), case.targets()
    optimizer = torch.optim.SGD(
        model.parameters(), lr=case.lr, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True
    )
    forward = _forward(model, bfloat16)
    criterion = nn.functional.mse_loss if case.regression else nn.functional.cross_entropy

    def plain_loss(x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return criterion(forward(x), targets)

    loss_of = _compile(plain_loss) if compiled else plain_loss

    def step() -> Any:
        optimizer.zero_grad()
        loss = loss_of(torch.from_numpy(x), torch.from_numpy(targets))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def infer(
    case: Case, channels_last: bool = False, compiled: bool = False, bfloat16: bool = False
) -> Call:
    forward, x = _forward(_build(case, channels_last).eval(), bfloat16), case.x()
    if compiled:
        forward = _compile(forward, freezing=True)  # folds batch norm and packs the weights

    def call() -> Any:
        with torch.inference_mode():
            return forward(torch.from_numpy(x)).numpy()

    return call


def loss(case: Case, channels_last: bool = False) -> Call:
    function, x = _chain(case.described.layers)[0], torch.from_numpy(case.x()).requires_grad_()
    labelled = isinstance(function, nn.CrossEntropyLoss)
    targets = torch.from_numpy(case.targets() if labelled else case.dy())

    def call() -> Any:
        value = function(x, targets)
        return value.item(), *torch.autograd.grad(value, x)

    return call


def passes(case: Case, channels_last: bool = False) -> Call:
    layer = _build(case, channels_last)[0]
    x, dy = torch.from_numpy(case.x()).requires_grad_(), torch.from_numpy(case.dy())
    inputs = [x, *(parameter for _, parameter in sorted(layer.named_parameters()))]

    def call() -> Any:
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    return call
