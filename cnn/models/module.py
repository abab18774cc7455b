"""`Module`, a network with a `forward` of its own, and the form that it has without its class."""

from collections.abc import Iterator, Sequence
from typing import Any

from cnn.core.arguments import Shape
from cnn.models.model import Model
from cnn.models.recording import Recording, check_new_layers, record, replay
from cnn.nn.base import Layer


class Module(Model):
    """Keep layers and `Parameter`s in attributes, and define `forward` as in PyTorch.

    `forward` runs once for each input shape, on symbolic tensors. Its graph is then compiled.
    """

    _adopts_layers = True

    def up_to(self, name: str) -> "Traced":
        """A model that shares these layers, and ends with the output of the one called `name`."""
        part = Traced.holding(self, record(self, self._built("up_to"), until=name))
        part._take_inputs_as(self)
        part._is_part = True
        return part

    def from_after(self, name: str) -> "Traced":
        """The rest: a model that shares these layers, and takes the output of that one."""
        part = Traced.holding(self, record(self, self._built("from_after"), after=name))
        part._is_part = True
        return part


class Traced(Module):
    """A Module that replays a recording of `forward`. Its layers can be frozen and replaced.

    One without a recording only holds layers and weights for the one above it.
    """

    _is_part = False  # of another model, and so with layers that only that one calls

    def __init__(
        self, kind: str, children: dict[str, Layer], recordings: dict[str, Recording] | None
    ) -> None:
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)
        self._kind_name, self._recordings = kind, recordings
        self._holders = dict(self.named_modules())

    @staticmethod
    def of(module: Module, *shapes: Sequence[int]) -> "Traced":
        """`module` for samples of these shapes, with the same layers but none of its code."""
        module.graph(*shapes)
        given: list[Shape] = [tuple(shape) for shape in shapes]
        return Traced.holding(module, record(module, given))

    @staticmethod
    def holding(module: Module, recordings: dict[str, Recording]) -> "Traced":
        traced = Traced(module._kind, module._children, recordings)
        traced._parameters.update(module._parameters)
        traced._set_input_shape([tuple(shape) for shape in recordings["inference"]["shapes"]])
        traced.seed, traced.precision = module.seed, module.precision
        return traced

    @property
    def _kind(self) -> str:
        return self._kind_name

    def forward(self, *inputs: Any) -> Any:
        if self._recordings is None:
            raise ValueError(
                f"this {self._kind} was saved as a part of a model, and runs only within it: use "
                "the model's up_to or activations"
            )
        mode = "training" if "training" in self._recordings and self.training else "inference"
        result = replay(self, self._recordings[mode], inputs, self._holders)
        if not self._is_part:
            check_new_layers(self, self._recordings.values(), self._holders)
        return result

    def _takes_several(self) -> bool:
        return self._recordings is not None and len(self._recordings["inference"]["shapes"]) > 1

    # It may stand for a ModuleList, a ModuleDict or a Sequential.

    def __getitem__(self, key: int | str) -> Any:
        return self._children[key] if isinstance(key, str) else list(self)[key]

    def __setitem__(self, key: int | str, layer: Layer) -> None:
        self.add_module(key if isinstance(key, str) else list(self._children)[key], layer)

    def __iter__(self) -> Iterator[Any]:
        return self.children()
