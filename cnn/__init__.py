"""Convolutional layers compiled with Cython, for NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from cnn import functional, nn
from cnn.core import __version__ as __version__
from cnn.core.parameter import Parameter
from cnn.core.runtime import get_num_threads, set_num_threads
from cnn.graph.tensor import Tensor
from cnn.graph.trace import TraceError
from cnn.models.module import Module
from cnn.models.sequential import Sequential
from cnn.nn import *  # noqa: F403
from cnn.nn import init as init
from cnn.nn.functions import creation, tensors
from cnn.nn.functions.creation import *  # noqa: F403
from cnn.nn.functions.tensors import *  # noqa: F403

if TYPE_CHECKING:
    from cnn import onnx as onnx
    from cnn import sklearn as sklearn
    from cnn.app.runs import train_on
    from cnn.data import load_dataset
    from cnn.data.augment import Affine, Crop, Erase, Flip, Jitter, Noise, RandomCrop, Shift, Turn
    from cnn.data.handwriting import Upstroke
    from cnn.data.rule import InputRule
    from cnn.formats.loading import load
    from cnn.formats.pytorch import from_torch
    from cnn.models.embedding import prepare
    from cnn.models.gradcheck import GradientError, check_gradients
    from cnn.models.pretrained import pretrained
    from cnn.models.unet import UNet
    from cnn.nn.losses import (
        BCELoss,
        BCEWithLogitsLoss,
        CrossEntropyLoss,
        L1Loss,
        Loss,
        MSELoss,
        NLLLoss,
        SmoothL1Loss,
    )
    from cnn.nn.optim import SGD, Adam, AdamW
    from cnn.training.diagnosis import DivergenceError
    from cnn.training.profiling import profile
    from cnn.training.schedules import Constant, Cosine, OneCycle, Step
    from cnn.training.trainer import Trainer

# Imported on first use, so that a program that only runs layers starts quickly.
_ON_USE = {
    "cnn.app.runs": ("train_on",),
    "cnn.data": ("load_dataset",),
    "cnn.data.augment": (
        "Affine", "Crop", "Erase", "Flip", "Jitter", "Noise", "RandomCrop", "Shift", "Turn",
    ),
    "cnn.data.handwriting": ("Upstroke",),
    "cnn.data.rule": ("InputRule",),
    "cnn.formats.pytorch": ("from_torch",),
    "cnn.models.pretrained": ("pretrained",),
    "cnn.models.embedding": ("prepare",),
    "cnn.models.gradcheck": ("GradientError", "check_gradients"),
    "cnn.formats.loading": ("load",),
    "cnn.models.unet": ("UNet",),
    "cnn.nn.losses": (
        "BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "L1Loss", "Loss", "MSELoss", "NLLLoss",
        "SmoothL1Loss",
    ),
    "cnn.nn.optim": ("SGD", "Adam", "AdamW"),
    "cnn.training.profiling": ("profile",),
    "cnn.training.trainer": ("Trainer",),
    "cnn.training.diagnosis": ("DivergenceError",),
    "cnn.training.schedules": ("Constant", "Cosine", "OneCycle", "Step"),
}  # fmt: skip

__all__ = [
    "SGD", "Adam", "AdamW", "Affine", "BCELoss", "BCEWithLogitsLoss", "Constant", "Cosine", "Crop",
    "CrossEntropyLoss", "DivergenceError", "Erase", "Flip", "GradientError", "InputRule", "Jitter",
    "L1Loss", "Loss", "MSELoss", "Module", "NLLLoss", "Noise", "OneCycle", "Parameter",
    "RandomCrop", "Sequential", "Shift", "SmoothL1Loss", "Step", "Tensor", "TraceError", "Trainer",
    "Turn", "UNet", "Upstroke", "check_gradients", "from_torch", "functional", "get_num_threads",
    "load", "load_dataset", "prepare", "pretrained", "profile", "set_num_threads", "train_on",
]  # fmt: skip
__all__ += nn.__all__

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("onnx", "sklearn"):  # these need extras, so `import *` leaves them out
            return importlib.import_module(f"cnn.{name}")
        for module, names in _ON_USE.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'cnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    # `import *` leaves out the tensors' functions, which would hide sum and max.
    return [*__all__, *tensors.__all__, *creation.__all__, "init"]
