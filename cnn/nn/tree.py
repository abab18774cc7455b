"""A layer as a tree of names: its children, its arrays, and their state."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from cnn.core import runtime
from cnn.core.arguments import flag
from cnn.core.arrays import Array
from cnn.core.parameter import Parameter

if TYPE_CHECKING:
    from numpy.random import Generator


class Seed:
    """Where a layer's weights and masks are drawn from. A model may set it until they are."""

    def __init__(self) -> None:
        self.value: tuple[int, ...] | None = None
        self._entropy = int.from_bytes(os.urandom(16))  # so that a copy draws the same

    def generator(self) -> Generator:
        return np.random.default_rng(self.value or self._entropy)

    def stream(self) -> Array:
        """Dropout's state: a seed, and the calls so far."""
        return np.array([self.generator().integers(2**63), 0], np.int64)


def part_copies(seeds: Iterable[Seed]) -> None:
    """Copies of a block within one model must not all draw the same masks."""
    taken = set()
    for seed in seeds:
        while seed._entropy in taken:
            seed._entropy += 1
        taken.add(seed._entropy)


class Tree:
    _is_container: ClassVar[bool] = False

    _children: dict[str, Any]
    _parameters: dict[str, Parameter]
    _seed: Seed
    _frozen = False

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        tree = super().__new__(cls)
        vars(tree).update(_children={}, _parameters={}, _seed=Seed())
        return tree

    def _add_stream(self) -> None:
        stream = Parameter.later((2,), self._seed.stream, np.int64, learned=False, stored=False)
        self._parameters["_stream"] = stream

    # Names

    def _layers(self) -> Iterator[tuple[str, Any]]:
        """Itself and all below it, with the prefix of their keys. A shared one comes twice."""
        stack: list[tuple[str, Tree]] = [("", self)]
        while stack:
            prefix, layer = stack.pop()
            yield prefix, layer
            stack += [(f"{prefix}{name}.", c) for name, c in reversed(layer._children.items())]

    def _leaves(self) -> Iterator[tuple[str, Any]]:
        return ((prefix, layer) for prefix, layer in self._layers() if not layer._is_container)

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        return ((prefix[:-1], layer) for prefix, layer in self._layers())

    def modules(self) -> Iterator[Any]:
        return iter({id(layer): layer for _, layer in self._layers()}.values())

    def named_children(self) -> Iterator[tuple[str, Any]]:
        return iter(self._children.items())

    def children(self) -> Iterator[Any]:
        return iter(self._children.values())

    def get_submodule(self, target: str) -> Any:
        layer: Any = self
        for name in target.split(".") if target else ():
            if name not in layer._children:
                raise ValueError(
                    f"there is no layer {target!r}: {type(layer).__name__} has "
                    + (", ".join(layer._children) or "none")
                )
            layer = layer._children[name]
        return layer

    def get_parameter(self, target: str) -> Parameter:
        """The `Parameter` behind a key of `state_dict`, which can be frozen on its own."""
        owner, _, name = target.rpartition(".")
        (layer := self.get_submodule(owner))._check_sized()
        if name not in layer._parameters:
            raise ValueError(f"there is no parameter {target!r}")
        parameter: Parameter = layer._parameters[name]
        return parameter

    def _named_parameters(self) -> dict[str, Parameter]:
        return {
            prefix + name: parameter
            for prefix, layer in self._layers()
            for name, parameter in layer._parameters.items()
        }

    def _trainable(self) -> dict[str, Parameter]:
        """A shared weight comes once, under its first key."""
        keys: dict[Parameter, str] = {}
        for key, parameter in self._named_parameters().items():
            if parameter.trainable:
                keys.setdefault(parameter, key)
        return {key: parameter for parameter, key in keys.items()}

    # State

    @property
    def frozen(self) -> bool:
        """A frozen layer does not learn, and a frozen batch norm uses its running statistics."""
        flags = []
        for _, layer in self._layers():
            own = [parameter.frozen for parameter in layer._parameters.values() if parameter.stored]
            flags += own or [layer._frozen] * (not layer._is_container)
        return all(flags)

    @frozen.setter
    def frozen(self, value: bool) -> None:
        for _, layer in self._layers():
            vars(layer)["_frozen"] = flag("frozen", value)
            for parameter in layer._parameters.values():
                parameter.frozen = value and parameter.stored

    def state_dict(self) -> dict[str, Array]:
        """Copies of the arrays, with the keys and shapes of the same PyTorch module."""
        return self._read(stored=True)

    def load_state_dict(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Copies `arrays` in. If any key or shape does not match, nothing changes."""
        self._load(arrays, stored=True)

    def random_state(self) -> dict[str, Array]:
        """Where each dropout is in its stream of masks."""
        return self._read(stored=False)

    def load_random_state(self, arrays: Mapping[str, ArrayLike]) -> None:
        self._load(arrays, stored=False)

    def _read(self, *, stored: bool) -> dict[str, Array]:
        for _, layer in self._layers():
            layer._check_sized()
        return {
            key: np.array(parameter.value, order="C")
            for key, parameter in self._named_parameters().items()
            if parameter.stored is stored
        }

    def _load(self, values: Mapping[str, ArrayLike], *, stored: bool) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"the state must be a dictionary of arrays, not {type(values).__name__}"
            )
        arrays = {key: np.asarray(value) for key, value in values.items()}
        with runtime.lock:
            sized: dict[int, tuple[Any, int, dict[str, Parameter]]] = {}
            expected: dict[str, Parameter] = {}
            for prefix, layer in self._layers():
                parameters = layer._parameters
                if (size := layer._size_to_load(arrays, prefix)) is not None:
                    _, _, parameters = sized.setdefault(
                        id(layer), (layer, size, layer._create(size))
                    )
                expected |= {
                    prefix + name: parameter
                    for name, parameter in parameters.items()
                    if parameter.stored is stored
                    and (name != "num_batches_tracked" or prefix + name in arrays)
                }
            check_match(expected, arrays)
            with np.errstate(all="ignore"):
                converted = {
                    key: arrays[key].astype(p.dtype, copy=False) for key, p in expected.items()
                }
            for layer, size, parameters in sized.values():
                layer._settle(size, parameters)
            for key, parameter in expected.items():
                parameter.assign(converted[key])

    # What a layer overrides whose input size may be left open

    def _check_sized(self) -> None:
        pass

    def _size_to_load(self, arrays: Mapping[str, Array], prefix: str) -> int | None:
        return None


def check_match(expected: Mapping[str, Parameter | Array], given: Mapping[str, Array]) -> None:
    """Raises one error that lists every key and shape that differs."""
    problems = [
        f"{key} {array.shape} is missing" for key, array in expected.items() if key not in given
    ]
    for key, array in given.items():
        if key not in expected:
            problems.append(f"{key} {array.shape} is not expected")
        elif array.shape != expected[key].shape:
            problems.append(f"{key} has shape {array.shape} instead of {expected[key].shape}")
        elif array.dtype.kind not in "fiu":
            problems.append(f"{key} has dtype {array.dtype} instead of {expected[key].dtype}")
    if problems:
        raise ValueError("the arrays do not match the model: " + "; ".join(problems))
