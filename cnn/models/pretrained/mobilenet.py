"""Networks of inverted residual blocks.

MobileNetV2: Sandler et al., 2018. MobileNetV3: Howard et al., 2019. EfficientNet: Tan and Le, 2019.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cnn.functional as F
import cnn.nn as nn
from cnn.graph.tensor import Tensor
from cnn.models.module import Module
from cnn.models.pretrained.classifier import Classifier, convolution
from cnn.models.sequential import Sequential

Activation = Callable[[Tensor], Tensor]


class SqueezeExcite(Module):
    """Weighs each channel by a gate that sees the whole picture."""

    def __init__(self, channels: int, squeezed: int, act: Activation, gate: Activation) -> None:
        super().__init__()
        self.conv_reduce, self.act = nn.Conv2d(channels, squeezed, 1), act
        self.conv_expand, self.gate = nn.Conv2d(squeezed, channels, 1), gate

    def forward(self, x: Tensor) -> Any:
        squeezed = self.act(self.conv_reduce(x.mean((2, 3), keepdim=True)))
        return x * self.gate(self.conv_expand(squeezed))


def _excite_b0(inputs: int, hidden: int) -> SqueezeExcite:
    return SqueezeExcite(hidden, inputs // 4, F.silu, F.sigmoid)


def _excite_v3(inputs: int, hidden: int) -> SqueezeExcite:
    quarter = 8 * -(-hidden // 32)  # rounded up to a multiple of 8
    return SqueezeExcite(hidden, quarter, F.relu, F.hardsigmoid)


class Stage(NamedTuple):
    kernel: int
    stride: int  # of its first block
    hidden: Sequence[int]  # the width inside each block
    outputs: int
    act: Activation
    excite: Callable[[int, int], nn.Layer] = lambda inputs, hidden: nn.Identity()


class Separable(Module):
    """The first block, which has nothing to expand."""

    def __init__(self, inputs: int, hidden: int, stride: int, stage: Stage) -> None:
        super().__init__()
        self.conv_dw = convolution(inputs, hidden, stage.kernel, stride, groups=hidden)
        self.bn1, self.se = nn.BatchNorm2d(hidden), stage.excite(inputs, hidden)
        self.conv_pw = convolution(hidden, stage.outputs, 1)
        self.bn2 = nn.BatchNorm2d(stage.outputs)
        self.act, self.residual = stage.act, stride == 1 and inputs == stage.outputs

    def forward(self, x: Tensor) -> Any:
        y = self.bn2(self.conv_pw(self.se(self.act(self.bn1(self.conv_dw(x))))))
        return y + x if self.residual else y


class InvertedResidual(Module):
    """Expands, filters each channel on its own, and projects back with no activation."""

    def __init__(self, inputs: int, hidden: int, stride: int, stage: Stage) -> None:
        super().__init__()
        self.conv_pw, self.bn1 = convolution(inputs, hidden, 1), nn.BatchNorm2d(hidden)
        self.conv_dw = convolution(hidden, hidden, stage.kernel, stride, groups=hidden)
        self.bn2, self.se = nn.BatchNorm2d(hidden), stage.excite(inputs, hidden)
        self.conv_pwl = convolution(hidden, stage.outputs, 1)
        self.bn3 = nn.BatchNorm2d(stage.outputs)
        self.act, self.residual = stage.act, stride == 1 and inputs == stage.outputs

    def forward(self, x: Tensor) -> Any:
        y = self.act(self.bn1(self.conv_pw(x)))
        y = self.se(self.act(self.bn2(self.conv_dw(y))))
        y = self.bn3(self.conv_pwl(y))
        return y + x if self.residual else y


def _stages(channels: int, stages: Sequence[Stage]) -> list[Sequential]:
    made = []
    for stage in stages:
        blocks = []
        for index, hidden in enumerate(stage.hidden):
            block = Separable if hidden == channels else InvertedResidual
            blocks.append(block(channels, hidden, 1 if index else stage.stride, stage))
            channels = stage.outputs
        made.append(Sequential(*blocks))
    return made


class EfficientNet(Classifier):
    """MobileNetV2 too, which differs only in its stages."""

    features_name, head_name = "global_pool", "classifier"

    def __init__(self, stages: Sequence[Stage], classes: int) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = convolution(3, 32, 3, 2), nn.BatchNorm2d(32)
        self.blocks, self.act = Sequential(*_stages(32, stages)), stages[0].act
        self.conv_head, self.bn2 = convolution(stages[-1].outputs, 1280, 1), nn.BatchNorm2d(1280)
        self.global_pool = Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.classifier = nn.Linear(1280, classes)

    def forward(self, x: Tensor) -> Any:
        x = self.blocks(self.act(self.bn1(self.conv_stem(self.normalize(x)))))
        return self.classifier(self.global_pool(self.act(self.bn2(self.conv_head(x)))))


class Expansion(Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.bn1 = convolution(inputs, outputs, 1), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Any:
        return F.hardswish(self.bn1(self.conv(x)))


class MobileNetV3(Classifier):
    """Its widest layer comes after the pooling, where it sees one pixel."""

    features_name, head_name = "flatten", "classifier"

    def __init__(self, stages: Sequence[Stage], features: int, classes: int) -> None:
        super().__init__()
        last = stages[-1].outputs
        self.conv_stem, self.bn1 = convolution(3, 16, 3, 2), nn.BatchNorm2d(16)
        self.blocks = Sequential(*_stages(16, stages), Sequential(Expansion(last, 6 * last)))
        self.conv_head, self.flatten = nn.Conv2d(6 * last, features, 1), nn.Flatten()
        self.classifier = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Any:
        x = self.blocks(F.hardswish(self.bn1(self.conv_stem(self.normalize(x)))))
        x = F.hardswish(self.conv_head(x.mean((2, 3), keepdim=True)))
        return self.classifier(self.flatten(x))


V2 = (
    Stage(3, 1, [32], 16, F.relu6),
    Stage(3, 2, [96, 144], 24, F.relu6),
    Stage(3, 2, [144, 192, 192], 32, F.relu6),
    Stage(3, 2, [192, 384, 384, 384], 64, F.relu6),
    Stage(3, 1, [384, 576, 576], 96, F.relu6),
    Stage(3, 2, [576, 960, 960], 160, F.relu6),
    Stage(3, 1, [960], 320, F.relu6),
)
B0 = (
    Stage(3, 1, [32], 16, F.silu, _excite_b0),
    Stage(3, 2, [96, 144], 24, F.silu, _excite_b0),
    Stage(5, 2, [144, 240], 40, F.silu, _excite_b0),
    Stage(3, 2, [240, 480, 480], 80, F.silu, _excite_b0),
    Stage(5, 1, [480, 672, 672], 112, F.silu, _excite_b0),
    Stage(5, 2, [672, 1152, 1152, 1152], 192, F.silu, _excite_b0),
    Stage(3, 1, [1152], 320, F.silu, _excite_b0),
)
V3_SMALL = (
    Stage(3, 2, [16], 16, F.relu, _excite_v3),
    Stage(3, 2, [72, 88], 24, F.relu),
    Stage(5, 2, [96, 240, 240], 40, F.hardswish, _excite_v3),
    Stage(5, 1, [120, 144], 48, F.hardswish, _excite_v3),
    Stage(5, 2, [288, 576, 576], 96, F.hardswish, _excite_v3),
)
V3_LARGE = (
    Stage(3, 1, [16], 16, F.relu),
    Stage(3, 2, [64, 72], 24, F.relu),
    Stage(5, 2, [72, 120, 120], 40, F.relu, _excite_v3),
    Stage(3, 2, [240, 200, 184, 184], 80, F.hardswish),
    Stage(3, 1, [480, 672], 112, F.hardswish, _excite_v3),
    Stage(5, 2, [672, 960, 960], 160, F.hardswish, _excite_v3),
)
