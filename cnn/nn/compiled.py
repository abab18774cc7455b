"""What the built-in layers share: fixed arguments, and weights that are drawn when needed."""

import inspect
import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

from cnn.core.arguments import Shape, sample_shapes
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.graph import shapes, trace
from cnn.graph.tensor import Tensor
from cnn.nn.base import Layer
from cnn.nn.tracing import trace_layer
from cnn.nn.tree import Seed

INITIALISATIONS = ("he", "xavier", "torch")
AXES = {1: ("channels", "length"), 2: ("channels", "height", "width")}


class Compiled(Layer):
    """A layer whose `forward` is made of the graph's operators."""

    _is_compiled = True

    def output_shape(self, shape: Any) -> Any:
        graph, _ = trace_layer(self, sample_shapes("shape", shape), False)
        found = tuple(node.shape for node in graph.outputs)
        return found if graph.several else found[0]

    def flops(self, shape: Any) -> int:
        graph, _ = trace_layer(self, sample_shapes("shape", shape), False)
        return sum(map(shapes.flops, graph.nodes))

    def _note_traced(self) -> None:
        """Arrays that `forward` may read become read-only: a trace could not see them change."""
        super()._note_traced()
        for name, value in vars(self).items() if self._has_users_forward else ():
            if isinstance(value, np.ndarray) and value.flags.writeable:
                vars(self)[name] = copy = value.copy()
                copy.flags.writeable = False


@cache
def _argument_names(constructor: Any) -> list[str]:
    """Those that decide what a layer computes."""
    given = list(inspect.signature(constructor).parameters.values())[1:]
    named = (one.name for one in given if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    return [name for name in named if name != "inplace"]


class BuiltIn(Compiled):
    """Each constructor argument is kept in an attribute of its own name."""

    @classmethod
    def _built_in(cls) -> type["BuiltIn"]:
        """The class of ours that it is, or derives from."""
        return next(base for base in cls.__mro__ if base.__module__.startswith("cnn.nn."))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name in _argument_names(self._built_in().__init__):
            raise AttributeError(f"{name} is fixed: make a new {type(self).__name__} instead")
        super().__setattr__(name, value)

    def _built_in_config(self) -> dict[str, Any]:
        return {name: self._argument(name) for name in _argument_names(self._built_in().__init__)}

    def _argument(self, name: str) -> Any:
        return getattr(self, name)

    @property
    def _has_users_constructor(self) -> bool:
        return type(self).__init__ is not self._built_in().__init__

    def config(self) -> dict[str, Any]:
        return super().config() if self._has_users_constructor else self._built_in_config()

    def __repr__(self) -> str:
        if self._has_users_constructor:
            return super().__repr__()
        defaults = inspect.signature(type(self).__init__).parameters
        shown = []
        for name, value in self.config().items():
            short = value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value
            if defaults[name].default is inspect.Parameter.empty:
                shown.append(repr(value if name == "padding" else short))
            elif short != defaults[name].default:
                shown.append(f"{name}={short!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _check_axes(self, x: Any, *axes: str) -> Shape:
        """`axes` names those of one sample. Returns its shape."""
        if len(shape := Tensor.of(x).node.shape) != len(axes):
            hint = ""
            if (len(axes), len(shape)) == (3, 2):
                hint = "; add the missing axis: x[:, None] for grey images, x[None] for one image"
            raise ValueError(
                f"{type(self).__name__} takes batches of shape (N, {', '.join(axes)}), "
                f"not {shapes.batch_text(shape)}{hint}"
            )
        return shape


class Weighted(BuiltIn):
    """A layer whose weights follow from its input size, which may be left open until a trace."""

    _size_name: ClassVar[str]  # the argument that is that size
    _names: tuple[str, ...] = ()  # of the parameters

    def _create(self, size: int) -> dict[str, Parameter]:
        """New parameters, for an input of `size` channels or features."""
        raise NotImplementedError

    def _size_of(self, shapes: Mapping[str, Shape]) -> int:
        """The input size that parameters of these shapes are for, or 0."""
        return (*next(iter(shapes.values()), ()), 0)[0]

    @property
    def _size(self) -> int | None:
        size: int | None = vars(self).get(self._size_name)
        return size

    def _start(self, *names: str) -> None:
        """Ends the constructor."""
        self._names = names
        if self._size is not None:
            self._settle(self._size, self._create(self._size))

    def _settle(self, size: int, parameters: dict[str, Parameter]) -> None:
        vars(self)[self._size_name] = size
        self._parameters.update(parameters)
        for parameter in parameters.values():
            parameter._frozen = self._frozen

    def _weights(self, shape: Shape, axis: int = 0, unit: str = "channels") -> dict[str, Parameter]:
        """Its parameters for an input of `shape`, within a trace."""
        size, parameters = self._size, self._parameters
        if size is None:
            if id(self) not in (sized := trace.active().sized):
                self._check_open_size(shape)
                sized[id(self)] = self, shape[axis], (made := self._create(shape[axis]))
                for parameter in made.values():
                    parameter._frozen = self._frozen
            _, size, parameters = sized[id(self)]
        if shape[axis] != size:
            hint = ""
            if axis == 0 and len(shape) == 3 and shape[2] == size:
                hint = "; if the channels come last, use x.transpose(0, 3, 1, 2)"
            if axis == -1 and len(shape) > 1:
                hint = "; for whole samples, put a Flatten before it"
            raise ValueError(
                f"{self._kind} expects {size} {unit}, but its input has {shape[axis]}{hint}"
            )
        return {name: parameters[name] for name in self._names}

    def _check_open_size(self, shape: Shape) -> None:
        """Refuses an input that its size should not be taken from."""

    def _check_sized(self) -> None:
        if self._size is None and self._names:
            raise ValueError(
                f"{self!r} does not know its {self._size_name} yet: give the model an "
                "input_shape, or run it on a batch"
            )

    def _size_to_load(self, arrays: Mapping[str, Array], prefix: str) -> int | None:
        if self._size is not None or not self._names:
            return None
        found = {
            name: arrays[key].shape for name in self._names if (key := prefix + name) in arrays
        }
        if not (size := self._size_of(found)):
            self._check_sized()
        return size

    def _has_weights(self) -> bool:
        return bool(self._names)

    def _weight(self, name: str) -> Parameter | None:
        if name in self._names:
            self._check_sized()
        return super()._weight(name)

    def _argument(self, name: str) -> Any:
        return name in self._names if name == "bias" else super()._argument(name)

    def _left_out(self, name: str) -> bool:
        return name in ("weight", "bias") and name not in self._names

    def __getattr__(self, name: str) -> Any:
        return None if self._left_out(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._left_out(name):
            raise AttributeError(f"this {type(self).__name__} was made without a {name}")
        super().__setattr__(name, value)

    def _set_parameter(self, name: str, parameter: Parameter) -> None:
        if name in self._names and (shape := self._parameters[name].shape) != parameter.shape:
            raise ValueError(f"{name} must have shape {shape}, not {parameter.shape}")
        super()._set_parameter(name, parameter)

    def _weight_and_bias(self, shape: Shape, outputs: int, init: str) -> dict[str, Parameter]:
        """For a weight of [outputs, inputs, ...] or, if transposed, [inputs, outputs, ...]."""
        return {
            name: Parameter.later(
                shape if name == "weight" else (outputs,),
                partial(_draw, self._seed, name, shape, outputs, init),
            )
            for name in self._names
        }

    def _filled(self, shape: Shape, **values: float) -> dict[str, Parameter]:
        return {
            name: Parameter.later(shape, partial(float, value), learned=not name.startswith("run"))
            for name, value in values.items()
            if name in self._names
        }


def _draw(seed: Seed, name: str, shape: Shape, outputs: int, init: str) -> Array | float:
    fan_in, fan_out = math.prod(shape[1:]), math.prod(shape) // shape[1]
    if init != "torch":
        deviation = math.sqrt(2 / (fan_in if init == "he" else fan_in + fan_out))
        return (
            seed.generator().standard_normal(shape, np.float32) * deviation
            if name == "weight"
            else 0
        )
    rng = seed.generator()
    draws = rng.random(shape, np.float32)
    if name == "bias":
        draws = rng.random(outputs, np.float32)
    return (2 * draws - 1) / math.sqrt(fan_in)
