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

from cnn.models.sequential import Sequential
from cnn.nn import BUILT_IN, Layer, Residual

T = TypeVar("T")

MAX_DEPTH = 32
INPUT_SIZES = ("in_channels", "in_features", "num_features")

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


def plain(value: Any) -> Any:
    """`value` with tuples and arrays as lists, as JSON and YAML will give it back."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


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


def describe_layer(layer: Layer) -> Any:
    """The spec of `layer`. A frozen one has `"frozen": True` beside its name."""
    if isinstance(layer, Sequential):
        return {"Sequential": [describe_layer(child) for child in layer]}
    if isinstance(layer, Residual):
        parts = layer.config().items()
        return {"Residual": {key: describe_layer(part) for key, part in parts if part is not None}}
    spec = {type(layer).__name__: plain(layer.config())}
    return {**spec, "frozen": True} if layer.frozen else spec


class LayerReader:
    """Turns specs into layers. `own` adds a user's classes; `classes` fills that placeholder."""

    def __init__(self, own: Iterable[type[Layer]] = (), classes: int | None = None) -> None:
        self.types: dict[str, type[Layer]] = {**BUILT_IN, "Sequential": Sequential}
        self.types |= {cls.__name__: cls for cls in own}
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
        cls = self.types[choose(name, self.types, "layer")]
        layer: Layer
        if cls is Sequential:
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
