"""The layers. `BUILT_IN` holds those that a config or a model file may name."""

from cnn.layers.activation import GELU, LeakyReLU, ReLU, ReLU6, Sigmoid, SiLU, Softmax, Tanh
from cnn.layers.base import Layer
from cnn.layers.containers import Residual
from cnn.layers.conv import Conv2d
from cnn.layers.dropout import Dropout, Dropout2d
from cnn.layers.linear import Flatten, Linear
from cnn.layers.norm import BatchNorm1d, BatchNorm2d, Normalize
from cnn.layers.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Dropout2d",
    "Flatten",
    "Layer",
    "LeakyReLU",
    "Linear",
    "MaxPool2d",
    "Normalize",
    "ReLU",
    "ReLU6",
    "Residual",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
]

BUILT_IN: dict[str, type[Layer]] = {name: globals()[name] for name in __all__ if name != "Layer"}
