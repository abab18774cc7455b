"""Convolutional layers compiled with Cython, for NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from cnn.core.runtime import get_num_threads, set_num_threads
from cnn.models.sequential import Sequential
from cnn.nn import (
    GELU,
    AdaptiveAvgPool2d,
    AvgPool2d,
    BatchNorm1d,
    BatchNorm2d,
    Conv2d,
    Dropout,
    Dropout2d,
    Flatten,
    Layer,
    LeakyReLU,
    Linear,
    MaxPool2d,
    Normalize,
    ReLU,
    ReLU6,
    Residual,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from cnn.nn.losses import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss, Loss, MSELoss
from cnn.nn.optim import SGD, Adam, AdamW

if TYPE_CHECKING:
    from cnn import onnx as onnx
    from cnn import sklearn as sklearn
    from cnn.data import load_dataset
    from cnn.data.augment import Affine, Crop, Erase, Flip, Shift
    from cnn.models.embedding import prepare
    from cnn.models.gradcheck import GradientError, check_gradients
    from cnn.models.modelfile import load
    from cnn.training.diagnosis import DivergenceError
    from cnn.training.profiling import profile
    from cnn.training.schedules import Constant, Cosine, OneCycle, Step
    from cnn.training.trainer import Trainer

__version__ = "0.1.0"

# Imported on first use, so that a program that only runs layers starts quickly.
_ON_USE = {
    "cnn.data": ("load_dataset",),
    "cnn.data.augment": ("Affine", "Crop", "Erase", "Flip", "Shift"),
    "cnn.models.embedding": ("prepare",),
    "cnn.models.gradcheck": ("GradientError", "check_gradients"),
    "cnn.models.modelfile": ("load",),
    "cnn.training.profiling": ("profile",),
    "cnn.training.trainer": ("Trainer",),
    "cnn.training.diagnosis": ("DivergenceError",),
    "cnn.training.schedules": ("Constant", "Cosine", "OneCycle", "Step"),
}

__all__ = [
    "GELU", "SGD", "Adam", "AdamW", "AdaptiveAvgPool2d", "Affine", "AvgPool2d", "BCELoss",
    "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d", "Constant", "Conv2d", "Cosine", "Crop",
    "CrossEntropyLoss", "DivergenceError", "Dropout", "Dropout2d", "Erase", "Flatten", "Flip",
    "GradientError", "Layer", "LeakyReLU", "Linear", "Loss", "MSELoss", "MaxPool2d", "Normalize",
    "OneCycle", "ReLU", "ReLU6", "Residual", "Sequential", "Shift", "SiLU", "Sigmoid", "Softmax",
    "Step", "Tanh", "Trainer", "check_gradients", "get_num_threads", "load", "load_dataset",
    "prepare", "profile", "set_num_threads",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("onnx", "sklearn"):  # these need extras, so `import *` leaves them out
            return importlib.import_module(f"cnn.{name}")
        for module, names in _ON_USE.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'cnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
