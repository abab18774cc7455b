"""`Sequential`: a model whose layers run in order."""

from collections.abc import Mapping, Sequence
from typing import Any

from cnn.models.module import Module
from cnn.nn.base import Layer
from cnn.nn.containers import Chain


class Sequential(Chain, Module):
    """Layers one after another. They are named by their places, or by a dictionary's keys."""

    _adopts_layers = False

    def __init__(
        self,
        *layers: Layer | Mapping[str, Layer],
        input_shape: Sequence[int] | None = None,
        seed: int | None = None,
    ) -> None:
        Module.__init__(self, input_shape, seed)
        first: Any = layers[0] if len(layers) == 1 else None
        for name, layer in first.items() if isinstance(first, Mapping) else enumerate(layers):
            self.add_module(str(name), layer)  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> Any:
        """A layer or, for a slice, a model that shares these layers and so their weights."""
        if not isinstance(index, slice):
            return super().__getitem__(index)
        start, _, step = index.indices(len(self))
        shape = self.input_shape if step == 1 else None
        if shape is not None and start:
            shape = self[:start].output_shape(shape)
        part = Sequential(*list(self)[index], input_shape=shape)
        part.precision = self.precision
        if start == 0:
            part._take_inputs_as(self)
        return part

    def __repr__(self) -> str:
        if self._is_numbered and not any(layer._has_users_forward for layer in self.modules()):
            return f"Sequential({', '.join(map(repr, self))})"
        return super().__repr__()

    def config(self) -> dict[str, Any]:
        return {"input_shape": self.input_shape, "seed": self.seed}
