"""A tensor that depends on the model's input, held as the layers that compute it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cnn.core.arguments import Shape
from cnn.models.sequential import Sequential
from cnn.nn import Flatten, Layer, Residual


class Padding(NamedTuple):
    """A `Pad` that waits for a convolution or pool to take it over."""

    before: tuple[int, int]
    after: tuple[int, int]
    value: float


@dataclass(frozen=True)
class Flow:
    """`shape` is one sample's in the graph. After a reshape it may not be what the layers give."""

    layers: tuple[Layer, ...]
    shapes: tuple[Shape, ...]  # before the first layer, and after each
    shape: Shape
    batch: int | None  # the file's batch size, if that is fixed
    padding: Padding | None = None

    @property
    def last(self) -> Layer | None:
        return self.layers[-1] if self.layers else None

    def plain(self) -> "Flow":
        """This flow, which must be just what its layers give."""
        if self.padding:
            raise ValueError("a Pad is supported only straight before a convolution or a pool")
        if self.shape != self.shapes[-1]:
            raise ValueError(
                f"no layer does the Reshape, Squeeze or Unsqueeze of samples from {self.shapes[-1]}"
                f" to {self.shape}: only flattening is supported"
            )
        return self

    def then(self, layer: Layer) -> "Flow":
        shape = layer.output_shape(self.plain().shape)
        return Flow((*self.layers, layer), (*self.shapes, shape), shape, self.batch)

    def first(self, count: int) -> "Flow":
        """The flow after the first `count` layers."""
        return Flow(self.layers[:count], self.shapes[: count + 1], self.shapes[count], self.batch)

    def with_last(self, layer: Layer) -> "Flow":
        """`layer` in place of the last one."""
        return self.plain().first(len(self.layers) - 1).then(layer)

    def unviewed(self) -> "Flow":
        """The same values in the shape that they had before any reshaping."""
        replace(self, shape=self.shapes[-1]).plain()
        return self.first(len(self.layers) - isinstance(self.last, Flatten))

    def viewed(self, shape: Shape) -> "Flow":
        flow = self.unviewed()
        return (
            flow.then(Flatten())
            if len(shape) == 1 != len(flow.shape)
            else replace(flow, shape=shape)
        )

    def plus(self, other: "Flow") -> "Flow":
        """A residual block, which starts where the two flows part."""
        if self.plain().shape != other.plain().shape:
            raise ValueError(
                f"broadcasting samples of {self.shape} and {other.shape} is not supported"
            )
        pairs = zip(self.layers, other.layers, strict=False)
        shared = sum(mine is theirs for mine, theirs in pairs)
        body, shortcut = (Sequential(*flow.layers[shared:]) for flow in (self, other))
        if _leaves(body) & _leaves(shortcut):
            raise ValueError("skip connections that cross are not supported, only nested ones")
        if len(body) < len(shortcut):
            body, shortcut = shortcut, body
        return self.first(shared).then(Residual(body, shortcut if len(shortcut) else None))


def _leaves(model: Sequential) -> set[int]:
    return {id(leaf) for _, leaf in model._leaves()}
