"""What every layer can do, and what a layer written in NumPy defines."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from cnn.core import runtime
from cnn.core.arguments import sample_shapes
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter, Reading
from cnn.graph.node import Graph
from cnn.graph.tensor import Tensor
from cnn.graph.trace import TraceError, current
from cnn.nn.tracing import call_layer, trace_layer
from cnn.nn.tree import Tree, check_match

if TYPE_CHECKING:
    from cnn.run.runner import Runner

# What a program ported from PyTorch would ask for, and what to do instead.
INSTEAD = {
    **dict.fromkeys(
        ("train", "eval", "training"),
        "layer(x) infers, and layer.forward(x) trains; a frozen batch norm always infers",
    ),
    **dict.fromkeys(("requires_grad", "requires_grad_"), "set layer.frozen"),
    "parameters": "see state_dict(); optimisers take no parameters, but the model in step(model)",
    "zero_grad": "each backward replaces the gradients",
}


def new_runner() -> "Runner":
    from cnn.run.runner import Runner  # the planner is half of what there is to import

    return Runner()


def _traced(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` as written runs only in a trace. Given arrays, it is the training pass."""

    @functools.wraps(forward)
    def method(self: "Layer", *inputs: Any, **options: Any) -> Any:
        if (trace := current.get()) is not None:
            return call_layer(trace, self, forward, inputs, options)
        return self._runner.forward(self, self._by_position(inputs, options))

    return method


class Layer(Tree):
    """The base class. For a layer of your own in NumPy, define `compute` and `gradient`.

    Pass its trainable arrays to `__init__` by name, and define `output_shape` if it changes
    the shape of a sample.
    """

    _is_compiled: ClassVar[bool] = False
    _has_users_forward: ClassVar[bool] = False
    _adopts_layers: ClassVar[bool] = False  # in attributes, even without such a forward

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _runner: "Runner"
    _precision = "float32"
    _was_traced = False
    _grads: tuple[list[Array | None], dict[str, Array]] | None = None

    def __init_subclass__(cls) -> None:
        remedy = "define compute(x) and gradient(x, dy), or subclass cnn.Module and define forward"
        never = {"compute", "gradient"} if cls._is_compiled else {"forward"}
        if unused := {"__call__", "backward", *never} & vars(cls).keys():
            raise TypeError(
                f"{cls.__name__} defines {min(unused)}, which a model would never call: "
                f"subclass cnn.Layer and {remedy}"
            )
        forward = inspect.getattr_static(cls, "forward")
        if "forward" in vars(cls) or not hasattr(forward, "__wrapped__"):  # a mixin's too
            cls.forward = _traced(forward)  # type: ignore[method-assign]
            cls._has_users_forward = not forward.__module__.startswith("cnn.nn.")

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        layer = super().__new__(cls)
        vars(layer)["_arguments"] = arguments, keywords
        if cls._has_users_forward:
            layer._add_stream()  # for F.dropout
        return layer

    def __init__(self, **parameters: ArrayLike) -> None:
        self._parameters.update({name: Parameter(value) for name, value in parameters.items()})

    def __copy__(self) -> Self:
        """Shares the layers and weights, but has attributes and plans of its own."""
        other = object.__new__(type(self))
        own = {"_children": {**self._children}, "_parameters": {**self._parameters}}
        vars(other).update(vars(self), _runner=new_runner(), **own)
        return other

    # What a layer of your own defines

    def compute(self, x: Array, /, **parameters: Array) -> Array:
        """The output for a batch. It must keep no state: threads may call it at once."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(x)")

    def gradient(
        self, x: Array, dy: Array, /, **parameters: Array
    ) -> Array | tuple[Array, Mapping[str, Array]]:
        """dx or, for a layer with parameters, (dx, their gradients by name)."""
        raise NotImplementedError(f"{type(self).__name__} must define gradient(x, dy) to train")

    def output_shape(self, shape: Any) -> Any:
        """The shape of one output, for one input of `shape`. Impossible shapes are refused."""
        return tuple(shape)

    def flops(self, shape: Any) -> int:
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

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Inference. It changes no state, and any number of threads may call it."""
        if current.get() is not None:
            return self.forward(*inputs, **options)
        return self._runner.infer(self, self._by_position(inputs, options) if options else inputs)

    @_traced
    def forward(self, x: Any) -> Any:
        """The training pass, which keeps what `backward` needs."""
        return Tensor.of(x).emit_with(self._parameters, "numpy", layer=self)

    def backward(self, dy: Any) -> Any:
        """dx for the last `forward`. Sets `grads`."""
        return self._runner.backward(self, dy)

    def _by_position(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        if settings := [name for name, value in named.items() if not np.ndim(value)]:
            raise TypeError(
                f"a model is called with batches alone, not {settings[0]}: let forward read an "
                "attribute, or use activations or up_to"
            )
        return inspect.signature(self.forward).bind(*inputs, **named).args if named else inputs

    def _inputs(self, x: Any) -> tuple[Any, ...]:
        """A tuple is several inputs if `forward` takes several, and else a batch of samples."""
        if isinstance(x, tuple) and self._takes_several():
            return x
        return (x,)

    def _takes_several(self) -> bool:
        given = inspect.signature(self.forward).parameters.values()
        return len(given) > 1 or any(one.kind is one.VAR_POSITIONAL for one in given)

    @property
    def training(self) -> bool:
        """Within a traced `forward`, whether it is traced for the training pass."""
        if (trace := current.get()) is None:
            raise AttributeError
        trace.asked_mode = True
        return trace.training

    def graph(self, *shapes: Sequence[int], training: bool = False) -> Graph:
        """The graph for one sample of each input. It settles the sizes that were left open."""
        with runtime.lock:
            graph, trace = trace_layer(self, [tuple(shape) for shape in shapes], training)
            for layer, size, parameters in trace.sized.values():
                layer._settle(size, parameters)
        return graph

    def _note_traced(self) -> None:
        vars(self)["_was_traced"] = True

    def _changed(self) -> None:
        """Makes every plan that holds a trace of this layer stale."""
        if self._was_traced and self._is_compiled and current.get() is None:
            runtime.clock.structure += 1

    def min_batch(self, shape: Any) -> int:
        """The smallest batch that trains: batch norm needs two values for each channel."""
        graph, _ = trace_layer(self, sample_shapes("shape", shape), True)
        lone = (n.arguments.get("from_batch") and n.size == n.shape[0] for n in graph.nodes)
        return 1 + any(lone)

    @property
    def grads(self) -> dict[str, Array]:
        """The trainable parameters' gradients, by their `state_dict` keys.

        An optimiser's `step` uses this very dictionary, so changes to it take effect.
        """
        latest = {key: parameter.last_gradient for key, parameter in self._trainable().items()}
        if self._grads is None or list(map(id, self._grads[0])) != list(map(id, latest.values())):
            found = {key: array for key, array in latest.items() if array is not None}
            vars(self)["_grads"] = [*latest.values()], found
        assert self._grads is not None
        return self._grads[1]

    @grads.setter
    def grads(self, gradients: Mapping[str, Array]) -> None:
        vars(self)["_grads"] = [p.last_gradient for p in self._trainable().values()], {**gradients}

    # Attributes

    def _has_weights(self) -> bool:
        return any(parameter.stored for parameter in self._parameters.values())

    def _weight(self, name: str) -> Parameter | None:
        """Its Parameter of that name, if it has one."""
        return self._parameters.get(name) or vars(self).get("_constants", {}).get(name)

    def __getattr__(self, name: str) -> Any:
        """`layer.weight` is a read-only copy, since a plan could not see a change in place."""
        if name == "_runner":  # few of a model's layers are ever called alone
            return vars(self).setdefault(name, new_runner())
        if name in vars(self).get("_children", ()):
            return self._children[name]
        if "_parameters" in vars(self) and (parameter := self._weight(name)) is not None:
            if current.get() is not None:
                return Tensor.of(parameter)
            return parameter if self._is_container else Reading.of(parameter)
        raise self._no_attribute(name)

    def _no_attribute(self, name: str) -> AttributeError:
        hint = f": {INSTEAD[name]}" if name in INSTEAD else ""
        return AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in INSTEAD:
            raise self._no_attribute(name)
        before = vars(self).get(name)
        numbers = isinstance(before, int | float) and isinstance(value, int | float)
        if numbers and value != before and self._was_traced and current.get():
            raise TraceError(f"forward runs once, not at each step, so it cannot count in {name}")
        inherited = getattr(type(self), name, None)
        if isinstance(inherited, property):
            super().__setattr__(name, value)
            return
        ours = inspect.isfunction(inherited) and inherited.__module__.startswith("cnn.")
        if ours and (name != "config" or not self._is_container or isinstance(value, Layer)):
            raise AttributeError(f"{name} is a method of every {self._kind}: use another name")
        if isinstance(value, Parameter):
            self._set_parameter(name, value)
        elif (parameter := self._weight(name)) is not None:
            check_match({name: parameter}, {name: np.asarray(value)})
            with np.errstate(over="ignore"):
                parameter.assign(value)
            return
        elif isinstance(value, Layer) and (
            self._adopts_layers or self._has_users_forward or name in self._children
        ):
            self.add_module(name, value)
        elif isinstance(value, Layer) and any(one._has_weights() for one in value.modules()):
            raise TypeError(
                f"a layer kept in the attribute {name!r} would be neither trained nor saved: "
                "put it in a cnn.Module, whose forward calls it"
            )
        else:
            if not hasattr(type(self), name):  # an imported layer may be called `classes`
                self._children.pop(name, None)
            super().__setattr__(name, value)
        self._changed()

    def __delattr__(self, name: str) -> None:
        if self._children.pop(name, None) is None and self._parameters.pop(name, None) is None:
            super().__delattr__(name)
        self._changed()

    def _set_parameter(self, name: str, parameter: Parameter) -> None:
        vars(self).pop(name, None)
        self._parameters[name] = parameter

    def register_buffer(self, name: str, tensor: ArrayLike | None, persistent: bool = True) -> None:
        """Keeps an array that does not learn: in `state_dict` too, if it is `persistent`."""
        if tensor is None or persistent:
            setattr(self, name, None if tensor is None else Parameter.buffer(tensor))
        else:
            vars(self).setdefault("_constants", {})[name] = Parameter.buffer(tensor)
            self._changed()

    def add_module(self, name: str, module: "Layer") -> None:
        if not isinstance(module, Layer):
            called = isinstance(module, type) and issubclass(module, Layer)
            hint = f": write {module.__name__}()" if called else ""
            if type(module).__module__.startswith("torch."):
                hint = ": that is PyTorch's, which cnn.from_torch converts"
            raise TypeError(f"layer {name} must be a cnn.Layer, not {module!r}{hint}")
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"a layer's name must be text without a dot, not {name!r}")
        if module is self or (module._children and any(one is self for one in module.modules())):
            raise ValueError(f"layer {name} holds the layer that it would be put in")
        if not hasattr(type(self), name):
            vars(self).pop(name, None)
        self._children[name] = module
        self._changed()

    def set_submodule(self, target: str, module: "Layer") -> None:
        owner, _, name = target.rpartition(".")
        self.get_submodule(owner).add_module(name, module)

    @property
    def _kind(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.config().items())
        return f"{type(self).__name__}({arguments})"
