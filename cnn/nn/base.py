"""What every layer can do, and how a layer written in NumPy joins a compiled model."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from cnn.core import runtime
from cnn.core.arguments import Shape, flag
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.nn import numpy_bridge, state
from cnn.plan.builder import Plan, Value
from cnn.plan.runner import Runner

# What a program ported from PyTorch would ask for, and what to do instead.
INSTEAD = {
    **dict.fromkeys(("train", "eval", "training"), "layer(x) infers, and layer.forward(x) trains"),
    **dict.fromkeys(("requires_grad", "requires_grad_"), "set layer.frozen"),
    "parameters": "see state_dict(); optimisers take no parameters, but the model in step(model)",
    "zero_grad": "each backward replaces the gradients",
}


class Layer:
    """The base class. For a layer of your own, define `compute` and `gradient`.

    Pass its trainable arrays to `__init__` by name, and define `output_shape` if it changes
    the shape of a sample.
    """

    _is_pointwise: ClassVar[bool] = False
    _is_channelwise: ClassVar[bool] = False  # it can take the channels of several samples as one
    _reads_planes: ClassVar[bool] = False  # alone, it can train in a planar plan
    _is_convolution: ClassVar[bool] = False

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _parameters: dict[str, Parameter]
    _runner: Runner
    _entropy: int  # stands in for a seed, so that a copy draws the same missing weights
    _frozen = False
    _seed: tuple[int, ...] | None = None
    _grads: tuple[list[Array | None], dict[str, Array]] | None = None

    def __init_subclass__(cls) -> None:
        if overridden := {"__call__", "forward", "backward"} & vars(cls).keys():
            raise TypeError(
                f"{cls.__name__} defines {min(overridden)}, which a model would never call: "
                "subclass cnn.Layer, and define compute(x) and gradient(x, dy) instead"
            )
        if cls._lower is not Layer._lower and (unused := {"compute", "gradient"} & {*vars(cls)}):
            raise TypeError(
                f"{cls.__name__} defines {min(unused)}, which a compiled layer would never call: "
                "subclass cnn.Layer instead"
            )

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        layer = super().__new__(cls)
        vars(layer).update(_parameters={}, _runner=Runner(), _arguments=(arguments, keywords))
        layer._entropy = int.from_bytes(os.urandom(16))
        return layer

    def __init__(self, **parameters: ArrayLike) -> None:
        for name, value in parameters.items():
            self._parameters[name] = Parameter(np.asarray(value, np.float32))

    # What a layer of your own defines

    def compute(self, x: Array, /, **parameters: Array) -> Array:
        """The output for a batch. It must keep no state: threads may call it at once."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(x)")

    def gradient(
        self, x: Array, dy: Array, /, **parameters: Array
    ) -> Array | tuple[Array, Mapping[str, Array]]:
        """dx or, for a layer with parameters, (dx, their gradients by name)."""
        raise NotImplementedError(f"{type(self).__name__} must define gradient(x, dy) to train")

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of one output, for one input of `shape`. Impossible shapes are refused."""
        return tuple(shape)

    def flops(self, shape: Shape) -> int:
        """The multiplications and additions of one sample's convolutions and linear layers."""
        return 0

    def config(self) -> dict[str, Any]:
        """The arguments that make this layer again."""
        if type(self).__init__ is Layer.__init__:
            return dict(self._arguments[1])
        positional, keywords = self._arguments
        bound = inspect.signature(type(self).__init__).bind_partial(self, *positional)
        return dict(list(bound.arguments.items())[1:]) | keywords

    # Running

    def __call__(self, x: ArrayLike) -> Array:
        """Inference. It changes no state, and any number of threads may call it."""
        return self._runner.infer(self, x)

    def forward(self, x: ArrayLike) -> Array:
        """The training pass, which keeps what `backward` needs."""
        return self._runner.forward(self, x)

    def backward(self, dy: ArrayLike) -> Array:
        """dx for the last `forward`. Sets `grads`."""
        return self._runner.backward(self, dy)

    @property
    def grads(self) -> dict[str, Array]:
        """The trainable parameters' gradients, by their `state_dict` keys.

        An optimiser's `step` uses this very dictionary, so changes to it take effect.
        """
        latest = {key: parameter.last_gradient for key, parameter in self._trainable().items()}
        if self._grads is None or list(map(id, self._grads[0])) != list(map(id, latest.values())):
            self.grads = {key: array for key, array in latest.items() if array is not None}
        assert self._grads is not None
        return self._grads[1]

    @grads.setter
    def grads(self, gradients: Mapping[str, Array]) -> None:
        self._grads = [p.last_gradient for p in self._trainable().values()], dict(gradients)

    @property
    def frozen(self) -> bool:
        """A frozen layer does not learn, and a frozen batch norm uses its running statistics."""
        return all(leaf._frozen for _, leaf in self._leaves())

    @frozen.setter
    def frozen(self, value: bool) -> None:
        for _, leaf in self._leaves():
            if leaf._frozen != flag("frozen", value):
                leaf._frozen = bool(value)
                runtime.clock.structure += 1

    def min_batch(self, shape: Shape) -> int:
        """The smallest batch that trains: batch norm needs two values for each channel."""
        return max((leaf._min_batch(sample) for _, leaf, sample in self._walk(shape)), default=1)

    # State

    def state_dict(self) -> dict[str, Array]:
        """Copies of the arrays, with the keys and shapes of the same PyTorch module."""
        return state.read(self, stored=True)

    def load_state_dict(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Copies `arrays` in. If any key or shape does not match, nothing changes."""
        state.load(self, arrays, stored=True)

    def random_state(self) -> dict[str, Array]:
        """Where each dropout layer is in its stream of masks."""
        return state.read(self, stored=False)

    def load_random_state(self, arrays: Mapping[str, ArrayLike]) -> None:
        state.load(self, arrays, stored=False)

    def __getattr__(self, name: str) -> Any:
        """`layer.weight` is a read-only copy, since a plan could not see a change in place."""
        if not name.startswith("_") and name in self._parameter_names():
            self._draw()
            copy = np.array(self._parameters[name].value, order="C")
            copy.flags.writeable = False
            return copy
        raise self._no_attribute(name)

    def _no_attribute(self, name: str) -> AttributeError:
        hint = f": {INSTEAD[name]}" if name in INSTEAD else ""
        return AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name in self._parameter_names():
            self.load_state_dict({**self.state_dict(), name: value})
        elif name in INSTEAD:
            raise self._no_attribute(name)
        elif isinstance(value, Layer) and any(n._parameter_names() for _, n in value._leaves()):
            raise TypeError(
                f"a layer kept in the attribute {name!r} would be neither trained nor saved: "
                "put it in a Sequential or a Residual"
            )
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.config().items())
        return f"{type(self).__name__}({arguments})"

    # What containers and compiled layers override

    def _leaves(self, prefix: str = "") -> Iterator[tuple[str, "Layer"]]:
        """Every layer that is no container, with the prefix of its keys."""
        yield prefix, self

    def _walk(self, shape: Shape, prefix: str = "") -> Iterator[tuple[str, "Layer", Shape]]:
        """The same, with the shape of each one's input."""
        yield prefix, self, shape

    def _parameter_names(self) -> tuple[str, ...]:
        return tuple(self._parameters)

    def _settle(self, shape: Shape) -> None:
        """Fixes the input size, if that was left open."""

    def _draw(self) -> None:
        """Makes the parameters, if they are missing."""

    def _candidates(self, arrays: Mapping[str, Array]) -> dict[str, Parameter]:
        """The parameters that this layer has, or would have on loading `arrays`."""
        return self._parameters

    def _adopt(self, parameters: dict[str, Parameter]) -> None:
        self._parameters = parameters

    def _min_batch(self, shape: Shape) -> int:
        return 1

    def _needs_padding(self, plan: Plan) -> bool:
        """Whether a plan of this layer alone must pad its channels to whole vectors."""
        return True

    def _input(self, plan: Plan, shape: Shape, needs_gradient: bool) -> Value:
        """Where a plan that starts with this layer should copy its input to."""
        return plan.value(shape, needs_gradient)

    def _lower(self, plan: Plan, x: Value) -> Value:
        """Adds this layer's operations to `plan`."""
        return numpy_bridge.lower(self, plan, x)

    def _build(self, shape: Shape) -> None:
        self.output_shape(shape)
        with runtime.lock:
            for _, leaf, sample in self._walk(shape):
                leaf._settle(sample)
                leaf._draw()

    def _named_parameters(self) -> dict[str, Parameter]:
        return {
            prefix + name: parameter
            for prefix, leaf in self._leaves()
            for name, parameter in leaf._parameters.items()
        }

    def _trainable(self) -> dict[str, Parameter]:
        return {
            prefix + name: parameter
            for prefix, leaf in self._leaves()
            for name, parameter in leaf._parameters.items()
            if parameter.learned and not leaf._frozen
        }
