"""Well-known networks as PyTorch modules: torchvision's, timm's, and those that neither has."""

import importlib
import sys
from collections.abc import Callable
from importlib import metadata
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F


def library(name: str) -> Any:
    """Imports timm or torchvision.

    PyPI's torchvision is compiled for CUDA. Beside a CPU build of PyTorch its detection operators
    do not load, and the import fails unless they are declared. No network here calls them.
    """
    mismatched = torch.version.cuda is None and "+cpu" not in metadata.version("torchvision")
    if sys.platform == "linux" and mismatched and not hasattr(torch.ops.torchvision, "nms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", schema)
    return importlib.import_module(name)


def _two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


UPSAMPLING: dict[str, Callable[[int], nn.Module]] = {
    "transposed": lambda channels: nn.ConvTranspose2d(channels, channels, 2, stride=2),
    "nearest": lambda _: nn.Upsample(scale_factor=2),
    "bilinear": lambda _: nn.Upsample(scale_factor=2, mode="bilinear"),
    "corners": lambda _: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
}


class UNet(nn.Module):
    """Ronneberger et al., 2015, with padded convolutions and batch norm. It takes any size."""

    def __init__(self, widths: tuple[int, ...], upsampling: str, classes: int = 2) -> None:
        super().__init__()
        pairs = list(pairwise((3, *widths)))
        self.down = nn.ModuleList(_two_convolutions(*pair) for pair in pairs)
        self.up = nn.ModuleList(UPSAMPLING[upsampling](wide) for _, wide in pairs[:0:-1])
        self.join = nn.ModuleList(_two_convolutions(a + b, a) for a, b in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, join in zip(self.up, self.join, strict=True):
            x, skip = up(x), skips.pop()
            x = F.pad(x, [0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]])
            x = join(torch.cat([skip, x], dim=1))
        return self.head(x)


def espcn(width: int = 64, scale: int = 3) -> nn.Sequential:
    """Super-resolution of the luminance: Shi et al., 2016."""
    return nn.Sequential(
        nn.Conv2d(1, width, 5, padding=2),
        nn.Tanh(),
        nn.Conv2d(width, width // 2, 3, padding=1),
        nn.Tanh(),
        nn.Conv2d(width // 2, scale**2, 3, padding=1),
        nn.PixelShuffle(scale),
    )


def dcgan_generator(latent: int = 100, widths: tuple[int, ...] = (512, 256, 128, 64)) -> nn.Module:
    """From noise of shape (latent, 1, 1) to a picture: Radford et al., 2015."""
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(pairwise((latent, *widths))):
        stride, padding = (2, 1) if index else (1, 0)
        layers.append(nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False))
        layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.ConvTranspose2d(widths[-1], 3, 4, 2, 1, bias=False), nn.Tanh())


def m5(width: int = 32, classes: int = 35) -> nn.Sequential:
    """Classifies raw audio: Dai et al., 2016."""
    layers: list[nn.Module] = []
    widths = (1, width, width, 2 * width, 2 * width)
    for inputs, outputs in pairwise(widths):
        layers.append(nn.Conv1d(inputs, outputs, *((3,) if layers else (80, 16))))
        layers += [nn.BatchNorm1d(outputs), nn.ReLU(inplace=True), nn.MaxPool1d(4)]
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    return nn.Sequential(*layers, *head)


OWN: dict[str, Callable[[], nn.Module]] = {
    "unet": lambda: UNet((16, 32, 64, 128), "transposed"),
    "unet_bilinear": lambda: UNet((16, 32, 64, 128), "bilinear"),
    "espcn": espcn,
    "dcgan": dcgan_generator,
    "m5": m5,
}


def build(name: str) -> nn.Module:
    """The same module on every call, with nothing random in its passes, so that answers agree."""
    with torch.device("meta"):
        if name in OWN:
            module = OWN[name]()
        elif name.startswith(("convnext", "regnet")):
            module = library("timm").create_model(name)
        else:
            options: dict[str, Any] = {}
            if name.startswith(("fcn", "lraspp")):
                options = {"weights_backbone": None}
            elif name == "googlenet":
                options = {"aux_logits": False, "init_weights": False}
            module = library("torchvision").models.get_model(name, **options)
    for part in module.modules():
        if type(part).__name__ in ("Dropout", "StochasticDepth"):
            part.p = 0.0
    torch.manual_seed(0)
    return randomised(module.to_empty(device="cpu"))


def randomised(module: nn.Module) -> nn.Module:
    """Gives it weights that keep the signal alive, none so plain that losing it would not show."""
    for key, tensor in module.state_dict().items():
        if not tensor.is_floating_point():
            tensor.zero_()
        elif tensor.ndim > 1:
            tensor.normal_(0, 1.2 * tensor[0].numel() ** -0.5)
        else:
            tensor.normal_(0 if key.endswith(("bias", "mean")) else 1, 0.1)
    return module


def main_output(output: Any) -> torch.Tensor:
    """torchvision's segmentation networks give a dictionary."""
    return output["out"] if isinstance(output, dict) else output
