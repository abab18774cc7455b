"""A whole model: layers in order, with what it takes to predict, describe and save."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

from numpy.typing import ArrayLike

from cnn.core.arguments import Shape, sample_shape, whole_number
from cnn.core.arrays import Array, as_batch
from cnn.nn.base import Layer
from cnn.nn.containers import Chain

if TYPE_CHECKING:
    from cnn.data.pictures import Picture


class Sequential(Chain):
    """Layers one after another.

    With `input_shape`, the shape of one sample, sizes are worked out and checked at once.
    `seed` fixes the weights that are still to be drawn, and the dropout masks.
    """

    classes: list[Any] | None = None  # what `predict` returns for each output
    picture: Picture | None = None  # how `predict` fits image files to the input
    input_range: tuple[float, float] | None = None  # of the training inputs

    def __init__(
        self, *layers: Layer, input_shape: Sequence[int] | None = None, seed: int | None = None
    ) -> None:
        super().__init__([(str(index), layer) for index, layer in enumerate(layers)])
        self.seed = None if seed is None else whole_number("seed", seed, 0, 2**64 - 1)
        self.input_shape = None if input_shape is None else sample_shape("input_shape", input_shape)
        if self.input_shape is not None:
            self.output_shape(self.input_shape)
            for _, leaf, shape in self._walk(self.input_shape):
                leaf._settle(shape)
        if self.seed is not None:
            for index, (_, leaf) in enumerate(self._leaves()):
                leaf._seed = leaf._seed or (self.seed, index)

    def __len__(self) -> int:
        return len(self._children)

    def __iter__(self) -> Iterator[Layer]:
        return (layer for _, layer in self._children)

    @overload
    def __getitem__(self, index: int) -> Layer: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Layer:
        """A layer or, for a slice, a model that shares these layers and so their weights."""
        if not isinstance(index, slice):
            return self._children[index][1]
        start, _, step = index.indices(len(self))
        shape = self.input_shape if step == 1 else None
        if shape is not None and start:
            shape = self[:start].output_shape(shape)
        part = Sequential(*list(self)[index], input_shape=shape)
        if start == 0:
            part.picture, part.input_range = self.picture, self.input_range
        return part

    def __repr__(self) -> str:
        return f"Sequential({', '.join(map(repr, self))})"

    def config(self) -> dict[str, Any]:
        return {"input_shape": self.input_shape, "seed": self.seed}

    def build(self, shape: Sequence[int]) -> None:
        """Fixes `input_shape`, and draws the weights that are missing."""
        shape = sample_shape("the shape", shape)
        self._build(shape)
        self.input_shape = shape

    def _build(self, shape: Shape) -> None:
        super()._build(shape)
        if self.input_shape is None:
            self.input_shape = shape

    def activations(self, x: ArrayLike) -> list[Array]:
        """Every layer's output, in inference."""
        outputs = [as_batch(x)]
        self.output_shape(outputs[0].shape[1:])
        for layer in self:
            outputs.append(layer(outputs[-1]))
        return outputs[1:]

    def summary(self, input_shape: Sequence[int] | None = None) -> str:
        """A table of each layer's output shape, trainable parameters and FLOPs for one sample."""
        if input_shape is None and self.input_shape is None:
            raise ValueError("summary needs the shape of a sample: pass input_shape=(1, 28, 28)")
        shape = sample_shape("input_shape", input_shape or self.input_shape)
        self._build(shape)
        rows = [("", "layer", "output", "parameters", "FLOPs"), ("", "input", _by(shape), "", "")]
        total = 0
        for prefix, leaf, sample in self._walk(shape):
            count = sum(p.value.size for p in leaf._parameters.values() if p.learned)
            figures = (f"{figure:,}" if figure else "" for figure in (count, leaf.flops(sample)))
            name = repr(leaf) + " frozen" * bool(count and leaf.frozen)
            rows.append((prefix[:-1], name, _by(leaf.output_shape(sample)), *figures))  # type: ignore[arg-type]
            total += count
        rows.append(("", "total", "", f"{total:,}", f"{self.flops(shape):,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "{:<%d}  {:<%d}  {:>%d}  {:>%d}  {:>%d}" % tuple(widths)  # noqa: UP031
        return "\n".join(layout.format(*row).rstrip() for row in rows)

    def predict(self, inputs: Any) -> Any:
        """The likeliest class of each input: arrays, paths, bytes or Pillow images."""
        from cnn.models import prediction

        return prediction.predict(self, inputs)

    def predict_proba(self, inputs: Any) -> Array:
        """Each input's probability of every class."""
        from cnn.models import prediction

        return prediction.predict_proba(self, inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file that `cnn.load` reads."""
        from cnn.models import modelfile

        modelfile.save(self, path)


def _by(shape: Shape) -> str:
    return "×".join(map(str, shape))
