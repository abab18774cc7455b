"""The layers. `BUILT_IN` holds those that a config or a model file may name."""

from cnn.nn.activation import GELU, LeakyReLU, ReLU, ReLU6, Sigmoid, SiLU, Softmax, Tanh
from cnn.nn.base import Layer
from cnn.nn.containers import Residual
from cnn.nn.conv import Conv2d
from cnn.nn.dropout import Dropout, Dropout2d
from cnn.nn.linear import Flatten, Linear
from cnn.nn.norm import BatchNorm1d, BatchNorm2d, Normalize
from cnn.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d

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
