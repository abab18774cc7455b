"""What the built-in layers share: fixed arguments, and weights that are drawn when needed."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cnn.core import runtime
from cnn.core.arguments import Shape
from cnn.core.arrays import Array, check_size
from cnn.core.parameter import Parameter
from cnn.nn.base import Layer

if TYPE_CHECKING:
    from numpy.random import Generator

INITIALISATIONS = ("he", "xavier", "torch")


class Compiled(Layer):
    """Each constructor argument is kept in an attribute of its own name."""

    _size_name: ClassVar[str] = ""  # the argument that may be None: the size of the input
    _names: tuple[str, ...] = ()  # of the parameters

    def _left_out(self, name: str) -> bool:
        return bool(self._size_name) and name in ("weight", "bias") and name not in self._names

    def __getattr__(self, name: str) -> Any:
        return None if self._left_out(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name in vars(self):
            raise AttributeError(f"{name} is fixed: make a new {type(self).__name__} instead")
        if self._left_out(name):
            raise AttributeError(f"this {type(self).__name__} was made without a {name}")
        super().__setattr__(name, value)

    @property
    def _has_users_constructor(self) -> bool:
        return not type(self).__init__.__module__.startswith("cnn.")

    def config(self) -> dict[str, Any]:
        if self._has_users_constructor:
            return super().config()
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        return {
            name: name in self._names if name == "bias" else getattr(self, name)
            for name in names
            if name != "inplace"
        }

    def __repr__(self) -> str:
        if self._has_users_constructor:
            return super().__repr__()
        defaults = inspect.signature(type(self).__init__).parameters
        shown = []
        for name, value in self.config().items():
            short = value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value
            if defaults[name].default is inspect.Parameter.empty:
                shown.append(repr(short))
            elif short != defaults[name].default:
                shown.append(f"{name}={short!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _create(self, size: int, rng: Generator) -> dict[str, Parameter]:
        """New parameters, for an input of `size` channels or features."""
        return {}

    def _size_of(self, arrays: Mapping[str, Array]) -> int | None:
        """The input size that these parameters are for."""
        return None

    @property
    def _size(self) -> int | None:
        return vars(self)[self._size_name] if self._size_name else 0

    def _check_input(self, shape: Shape, *axes: str) -> None:
        """`axes` names the axes of one sample, the first of which must have the input size."""
        name = type(self).__name__
        if len(shape) != len(axes):
            hint = "; put a Flatten before it" if len(axes) == 1 < len(shape) else ""
            if (len(axes), len(shape)) == (3, 2):
                hint = "; add the missing axis: x[:, None] for grey images, x[None] for one image"
            raise ValueError(
                f"{name} takes batches of shape (N, {', '.join(axes)}), "
                f"not ({', '.join(map(str, ('N', *shape)))}){hint}"
            )
        if self._size and shape[0] != self._size:
            last = len(shape) == 3 and shape[2] == self._size
            hint = "; if the channels come last, use x.transpose(0, 3, 1, 2)" if last else ""
            raise ValueError(
                f"{name} expects {self._size} {axes[0]}, but its input has {shape[0]}{hint}"
            )

    def _parameter_names(self) -> tuple[str, ...]:
        return self._names

    def _settle(self, shape: Shape) -> None:
        if self._size is None:
            vars(self)[self._size_name] = shape[0]

    def _draw(self) -> None:
        with runtime.lock:
            self._adopt(self._candidates({}))

    def _candidates(self, arrays: Mapping[str, Array]) -> dict[str, Parameter]:
        if self._parameters or not self._names:
            return self._parameters
        size = self._size_of(arrays) if self._size is None else self._size
        if size is None:
            raise ValueError(
                f"{self!r} does not know its {self._size_name} yet: give the model an "
                "input_shape, or run it on a batch"
            )
        return self._create(size, np.random.default_rng(self._seed or self._entropy))

    def _adopt(self, parameters: dict[str, Parameter]) -> None:
        if self._size is None and parameters:
            vars(self)[self._size_name] = self._size_of({k: p.value for k, p in parameters.items()})
        self._parameters = parameters

    def _storage(self, name: str) -> Array | None:
        return self._parameters[name].storage if name in self._parameters else None


def draw_weight_and_bias(
    shape: Shape, biased: bool, init: str, rng: Generator
) -> dict[str, Parameter]:
    """For a weight of [outputs, inputs] or [outputs, inputs, height, width]."""
    check_size(shape)
    fan_in, fan_out = math.prod(shape[1:]), math.prod(shape) // shape[1]
    bias = np.zeros(shape[0], np.float32)
    if init == "torch":
        weight, bias = (
            (2 * rng.random(size, np.float32) - 1) / math.sqrt(fan_in)
            for size in (shape, shape[:1])
        )
    else:
        deviation = math.sqrt(2 / (fan_in if init == "he" else fan_in + fan_out))
        weight = rng.standard_normal(shape, np.float32) * deviation
    parameters = {"weight": Parameter(weight, convolution=len(shape) == 4)}
    return parameters | {"bias": Parameter(bias)} if biased else parameters
