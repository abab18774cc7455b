"""Finds the layer of ours that does just what a PyTorch module does."""

import inspect
from typing import Any

import torch

from cnn.nn import BUILT_IN, StochasticDepth
from cnn.nn.base import Layer

# What a subclass would override to compute something else.
BEHAVIOUR = {"forward", "_conv_forward", "_output_padding"}


def matching_layer(module: Any) -> Layer | None:
    """It has new weights. None means that the module's own `forward` is to be followed."""
    if BEHAVIOUR & vars(module).keys():
        return None
    for base in type(module).__mro__:
        library, name = base.__module__.partition(".")[0], base.__name__
        try:
            if (library, name) == ("torchvision", "StochasticDepth"):
                return StochasticDepth(module.p, module.mode)
            if (library, name) == ("timm", "DropPath") and module.scale_by_keep:
                return StochasticDepth(module.drop_prob)
            if name in BUILT_IN and base is getattr(torch.nn, name, None):
                return BUILT_IN[name](**_arguments(module, BUILT_IN[name]))
        except (TypeError, ValueError):
            return None  # if it is ever called, its function names what is not supported
        if BEHAVIOUR & vars(base).keys():
            break
    return None


def _arguments(module: Any, ours: type[Layer]) -> dict[str, Any]:
    """PyTorch's layers keep their arguments in attributes of the same names, but for `bias`."""
    found = {
        name: getattr(module, name)
        for name, argument in inspect.signature(ours.__init__).parameters.items()
        if argument.kind is argument.POSITIONAL_OR_KEYWORD and hasattr(module, name)
    }
    return found | ({"bias": found["bias"] is not None} if "bias" in found else {})
