"""ConvNeXt: Liu et al., "A ConvNet for the 2020s", 2022."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import cnn.functional as F
import cnn.nn as nn
from cnn.core.parameter import Parameter
from cnn.graph.tensor import Tensor
from cnn.models.module import Module
from cnn.models.pretrained.classifier import Classifier
from cnn.models.sequential import Sequential


class ChannelNorm(Module):
    """Layer norm over each pixel's channels. The permutes move no data."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = Parameter(np.ones(channels)), Parameter(np.zeros(channels))
        self.channels = channels

    def forward(self, x: Tensor) -> Any:
        x = F.layer_norm(x.permute(0, 2, 3, 1), (self.channels,), self.weight, self.bias, 1e-6)
        return x.permute(0, 3, 1, 2)


class Mlp(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(width, 4 * width, 1), nn.Conv2d(4 * width, width, 1)

    def forward(self, x: Tensor) -> Any:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma: Any = Parameter(np.full(width, 1e-6))
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm, self.mlp = ChannelNorm(width), Mlp(width)

    def forward(self, x: Tensor) -> Any:
        return x + self.mlp(self.norm(self.conv_dw(x))) * self.gamma.reshape(1, -1, 1, 1)


class Stage(Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        halve = [ChannelNorm(inputs), nn.Conv2d(inputs, width, 2, 2)] if inputs != width else []
        self.downsample = Sequential(*halve)
        self.blocks = Sequential(*(Block(width) for _ in range(depth)))

    def forward(self, x: Tensor) -> Any:
        return self.blocks(self.downsample(x))


class Head(Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.norm, self.fc = nn.LayerNorm(width, eps=1e-6), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Any:
        return self.fc(self.norm(x.mean((2, 3))))


class ConvNeXt(Classifier):
    features_name, head_name = "head.norm", "head.fc"

    def __init__(self, widths: Sequence[int], depths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.stem = Sequential(nn.Conv2d(3, widths[0], 4, 4), ChannelNorm(widths[0]))
        self.stages = Sequential(*map(Stage, (widths[0], *widths), widths, depths))
        self.head = Head(widths[-1], classes)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.stages(self.stem(self.normalize(x))))
