"""Layers made of layers."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from cnn.nn.base import Layer
from cnn.nn.compiled import Compiled


class Container(Compiled):
    _is_container = True

    def forward(self, *inputs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward: call the layers in it")

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._children.items()]
        inside = "".join(f"\n{line}" for line in lines).replace("\n", "\n  ")
        return f"{self._kind}({inside}{chr(10) * bool(lines)})"


class Listed(Container):
    """Its children have an order, and are named by their places unless they are given names."""

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._children.values()))

    @property
    def _is_numbered(self) -> bool:
        return list(self._children) == [str(index) for index in range(len(self))]

    def _name_at(self, index: Any) -> str:
        return list(self._children)[operator.index(index)]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return self._children[self._name_at(index)]

    def __setitem__(self, index: int, layer: Layer) -> None:
        self.add_module(self._name_at(index), layer)

    def append(self, module: Layer) -> Self:
        names = map(str, itertools.count(len(self)))  # one may have been deleted
        self.add_module(next(name for name in names if name not in self._children), module)
        return self

    def extend(self, modules: Iterable[Layer]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def insert(self, index: int, module: Layer) -> Self:
        layers = list(self.append(module))
        layers.insert(index, layers.pop())
        self._children.clear()
        return self.extend(layers)

    __iadd__ = extend


class ModuleList(Listed):
    """A list of layers that a `Module` trains and saves, and whose `forward` calls as it likes."""

    def __init__(self, modules: Iterable[Layer] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ModuleDict(Container):
    """The same as a dictionary."""

    def __init__(self, modules: Mapping[str, Layer] | None = None) -> None:
        for name, module in dict(modules or {}).items():
            self.add_module(name, module)

    def __getitem__(self, name: str) -> Any:
        return self._children[name]

    def __setitem__(self, name: str, module: Layer) -> None:
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[str]:
        return iter(self._children)

    def keys(self) -> Iterable[str]:
        return self._children.keys()

    def values(self) -> Iterable[Any]:
        return self._children.values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._children.items()


class Chain(Listed):
    """Layers one after another. `cnn.Sequential` adds what a whole model needs."""

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class Residual(Container):
    """body(x) + shortcut(x). Without a shortcut, body(x) + x."""

    def __init__(self, body: Layer, shortcut: Layer | None = None) -> None:
        self.add_module("body", body)
        if shortcut is not None:
            self.add_module("shortcut", shortcut)

    @property
    def body(self) -> Any:
        return self._children["body"]

    @property
    def shortcut(self) -> Any:
        return self._children.get("shortcut")

    def config(self) -> dict[str, Any]:
        return {"body": self.body, "shortcut": self.shortcut}

    __repr__ = Layer.__repr__

    def forward(self, x: Any) -> Any:
        # Each branch has an x of its own, which it may change in place.
        body = self.body(x.clone())
        other = x if self.shortcut is None else self.shortcut(x.clone())
        if body.node.shape != other.node.shape:
            source = "its input is" if self.shortcut is None else "its shortcut gives"
            raise ValueError(
                f"Residual's body gives {body.node.shape}, but {source} {other.node.shape}"
            )
        return body + other
