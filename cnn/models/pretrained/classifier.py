"""What the pretrained families share. Their attributes are named as timm's weights are."""

import cnn.nn as nn
from cnn.models.module import Module


class Classifier(Module):
    """It takes pixels from 0 to 1, and ends in one linear layer."""

    head_name: str  # that layer
    features_name: str  # the layer whose output it takes

    def __init__(self) -> None:
        super().__init__()
        self.normalize: nn.Layer = nn.Identity()  # published weights bring their own scaling


def convolution(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    """Padded to keep the size, and with no bias, since batch norm follows."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
