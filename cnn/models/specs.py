"""Objects as plain data, the notation of configs and model files.

A spec is `"ReLU"` or `{"Conv2d": {"out_channels": 8, ...}}`. A name is only ever looked up in a
table of classes, so reading a spec imports nothing.
"""

import functools
import inspect
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from cnn.core.arguments import flag, sample_shapes, whole_number
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.models.description import MAX_DEPTH, OWN
from cnn.models.module import Module, Traced
from cnn.models.sequential import Sequential
from cnn.nn import BUILT_IN, Layer, Residual

T = TypeVar("T")

INPUT_SIZES = ("in_channels", "in_features", "num_features", "num_channels")

_SLIPS = (  # what YAML makes of a mistyped line, and the remedy
    (r"\d+", "a decimal number takes a point, not a comma"),
    (r"[^(]+\)", "write a pair in square brackets, as [3, 3]"),
    (r"\w+ ?[:=].+", "write name: value, with a space after the colon"),
    (r"lr|learning.?rate", "the rate is the optimiser's lr, as in optimizer: {SGD: {lr: 0.01}}"),
)
_signature = functools.lru_cache(inspect.signature)


def choose(word: object, valid: Iterable[str], kind: str) -> str:
    """The valid name that `word` spells, in any letter case; else an error with the nearest."""
    names = list(valid)
    if isinstance(word, str) and word in names:
        return word
    by_lower = {name.lower(): name for name in names}
    if str(word).lower() in by_lower:
        return by_lower[str(word).lower()]
    import difflib

    nearest = difflib.get_close_matches(str(word).lower()[:100], by_lower, 1, cutoff=0.5)
    hint = f"did you mean {by_lower[nearest[0]]}? " if nearest else ""
    hint = next((f"{slip}; " for sign, slip in _SLIPS if re.fullmatch(sign, str(word))), hint)
    choices = f"choose from {', '.join(names)}" if names else "there are none to give"
    raise ValueError(f"unknown {kind} {reprlib.repr(word)}: {hint}{choices}")


def split(spec: object) -> tuple[object, Any]:
    """The name in `spec` and its arguments."""
    if isinstance(spec, str):
        return spec, {}
    if isinstance(spec, dict) and len(spec) == 1:
        ((name, arguments),) = spec.items()
        return name, {} if arguments is None else arguments
    level = isinstance(spec, dict) and next(iter(spec.values()), 0) is None
    remedy = ": indent the arguments further than the name" if level else ""
    raise ValueError(
        f"expected Name or Name: {{argument: value}}, not {reprlib.repr(spec)}{remedy}"
    )


def named_arguments(cls: type, arguments: object) -> dict[str, Any]:
    """`arguments` under the exact names that `cls` takes."""
    if not isinstance(arguments, dict):
        raise ValueError(
            f"{cls.__name__} takes {{argument: value}} pairs, not {reprlib.repr(arguments)}"
        )
    parameters = _signature(cls).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(arguments)
    kind = f"{cls.__name__} argument"
    named = {choose(key, parameters, kind): value for key, value in arguments.items()}
    if len(named) < len(arguments):
        raise ValueError(f"{cls.__name__} is given an argument twice: remove one")
    for name, parameter in parameters.items():
        if name not in named and parameter.default is parameter.empty:
            if name in INPUT_SIZES:
                named[name] = None
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                raise ValueError(f"{cls.__name__} needs the argument {name}")
    return named


def construct(cls: type[T], arguments: Mapping[str, Any]) -> T:
    """`cls(**arguments)`, where a value of the wrong type is a fault of the file."""
    try:
        return cls(**arguments)
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from error


def make(spec: object, classes: Mapping[str, type[T]], kind: str) -> T:
    """The optimiser, loss, schedule or augmentation that `spec` describes."""
    name, arguments = split(spec)
    cls = classes[choose(name, classes, kind)]
    return construct(cls, named_arguments(cls, arguments))


class LayerReader:
    """Turns specs into layers. `own` adds a user's classes; `classes` fills that placeholder."""

    def __init__(self, own: Iterable[type[Layer]] = (), classes: int | None = None) -> None:
        self.types: dict[str, type[Layer]] = {**BUILT_IN, "Sequential": Sequential}
        self.types |= {cls.__name__: cls for cls in own}
        self.reads_modules = False  # only a model file holds their weights
        self.classes = classes

    def read_all(self, specs: object, depth: int = 0) -> list[Layer]:
        if not isinstance(specs, list):
            raise ValueError(f"expected a list of layers, not {reprlib.repr(specs)}")
        layers = []
        for index, spec in enumerate(specs):
            try:
                layers.append(self.read(spec, depth + 1))
            except ValueError as error:
                raise ValueError(f"layer {index}: {error}") from error
        return layers

    def read(self, spec: object, depth: int = 0) -> Layer:
        if depth > MAX_DEPTH:
            raise ValueError(f"layers may nest {MAX_DEPTH} deep at most")
        frozen = False
        if isinstance(spec, dict) and (flags := [k for k in spec if str(k).lower() == "frozen"]):
            spec = dict(spec)
            frozen = spec.pop(flags[0])
            if not isinstance(frozen, bool):
                raise ValueError(f"frozen must be true or false, not {reprlib.repr(frozen)}")
        name, arguments = ("Sequential", spec) if isinstance(spec, list) else split(spec)
        if name == "Module" and self.reads_modules:
            return self._module(arguments, depth)
        cls = self.types[choose(name, self.types, "layer")]
        layer: Layer
        if cls is Sequential and isinstance(arguments, dict) and self.reads_modules:
            layer = Sequential(self._named(arguments, depth))
        elif cls is Sequential:
            layer = Sequential(*self.read_all(arguments, depth))
        else:
            named = named_arguments(cls, arguments)
            for key, value in named.items():
                if cls is Residual and (value is not None or key == "body"):
                    named[key] = self.read(value, depth + 1)
                elif self.classes is not None and str(value).lower() == "classes":
                    named[key] = self.classes
            layer = construct(cls, named)
        if frozen:
            layer.frozen = True
        return layer

    def _named(self, specs: Mapping[str, Any], depth: int) -> dict[str, Layer]:
        return {name: self.read(spec, depth + 1) for name, spec in specs.items()}

    def _module(self, spec: Any, depth: int) -> Traced:
        module = Traced(str(spec["class"]), self._named(spec["layers"], depth), spec.get("forward"))
        if not spec["stream"]:
            del module._parameters["_stream"]
        for name, held in spec["parameters"].items():
            shape = tuple(whole_number("a size", size, 0) for size in held["shape"])
            learned, whole = flag("learned", held["learned"]), flag("whole", held["whole"])
            dtype = np.int64 if whole and not learned else np.float32
            module._parameters[name] = Parameter.later(shape, None, dtype, learned=learned)
        return module


def rebuild_network(
    description: Mapping[str, Any], tensors: Mapping[str, Array], layers: Iterable[type[Layer]] = ()
) -> Module:
    """The reverse of `describe_network`. `layers` are the user's own NumPy classes."""
    reader = LayerReader()
    reader.reads_modules = True
    try:
        own, given = description.get("own_layers") or [], {cls.__name__: cls for cls in layers}
        if missing := ", ".join(name for name in own if name not in given):
            raise ValueError(
                f"it has layers of its author's: use cnn.load(path, layers=[{missing}])"
            )
        if "network" in description:
            spec, prefix = description["network"], OWN
        else:  # format 1
            spec, prefix = {"Sequential": description.get("layers")}, ""
        reader.types |= {prefix + name: given[name] for name in own}
        network = reader.read(spec)
        if not isinstance(network, Module):
            raise ValueError(f"it holds a lone {type(network).__name__}, not a model")
        network.load_state_dict(tensors)
        for key, first in description.get("shared", {}).items():
            owner, _, name = key.rpartition(".")
            network.get_submodule(owner)._set_parameter(name, network.get_parameter(first))
        for key in description.get("frozen", ()):
            network.get_parameter(key).frozen = True
        if (shape := description.get("input_shape")) is not None:
            network.build(sample_shapes("input_shape", shape))
    except (LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"its architecture is damaged ({error!r})") from error
    return network
