"""Converts a PyTorch module, by running a copy of it on stand-ins for our traced tensors."""

from collections.abc import Sequence
from typing import Any

from cnn.core.arguments import sample_shapes
from cnn.graph.trace import TraceError
from cnn.models.module import Traced


def from_torch(module: Any, input_shape: Sequence[Any]) -> Traced:
    """A model that computes what `module` does, in inference and in training, under its keys.

    `input_shape` is that of one sample or, for several inputs, a tuple of such shapes.
    """
    if not any(base.__module__ == "torch.nn.modules.module" for base in type(module).__mro__):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    from cnn.formats.pytorch.modules import Mirror  # imports PyTorch

    mirror, shapes = Mirror(module), sample_shapes("input_shape", input_shape)
    try:
        return Traced.holding(mirror, mirror.recorded(shapes))
    except ValueError as error:
        if len(shapes[0]) == 4 and not isinstance(error, TraceError):
            hint = f"in input_shape, leave out the batch axis: {shapes[0][1:]}"
            raise ValueError(f"{error}\n{hint}") from None
        raise
