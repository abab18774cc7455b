"""Layers made of layers, and the fusions between neighbours."""

from collections.abc import Iterator, Sequence
from typing import Any

from cnn.core.arguments import Shape
from cnn.nn.activation import ReLU
from cnn.nn.base import Layer
from cnn.nn.conv import Conv2d
from cnn.nn.linear import Flatten, Linear
from cnn.nn.norm import BatchNorm
from cnn.nn.pooling import MaxPool2d
from cnn.plan.builder import Plan, Value

Named = tuple[str, Layer]


class Container(Layer):
    def __init__(self, children: Sequence[Named]) -> None:
        for name, child in children:
            if not isinstance(child, Layer):
                called = isinstance(child, type) and issubclass(child, Layer)
                hint = f": write {child.__name__}()" if called else ""
                raise TypeError(f"layer {name} must be a cnn.Layer, not {child!r}{hint}")
        self._children = tuple(children)
        owners: dict[int, str] = {}
        for prefix, leaf in self._leaves():
            has_weights = any(not name.startswith("_") for name in leaf._parameter_names())
            if has_weights and owners.setdefault(id(leaf), prefix) != prefix:
                raise ValueError(
                    f"layers {owners[id(leaf)][:-1]} and {prefix[:-1]} are the same "
                    f"{type(leaf).__name__}, and shared weights are not supported: make two"
                )

    def flops(self, shape: Shape) -> int:
        return sum(leaf.flops(sample) for _, leaf, sample in self._walk(shape))

    def _leaves(self, prefix: str = "") -> Iterator[Named]:
        for name, child in self._children:
            yield from child._leaves(f"{prefix}{name}.")


def _output_of(name: str, layer: Layer, shape: Shape) -> Shape:
    """`layer.output_shape`, with the layer's place in any error."""
    try:
        output = tuple(layer.output_shape(shape))
        if min(output, default=1) < 1:
            raise ValueError(f"{type(layer).__name__} turns {shape} into {output}, which is empty")
        return output
    except ValueError as error:
        message = str(error)
        rest = "." + message.removeprefix("layer ") if isinstance(layer, Container) else ""
        nested = rest and message.startswith("layer ")
        raise ValueError(f"layer {name}{rest}" if nested else f"layer {name}: {message}") from None


class Chain(Container):
    """Layers one after another. `cnn.Sequential` adds what a whole model needs."""

    def output_shape(self, shape: Shape) -> Shape:
        for name, child in self._children:
            shape = _output_of(name, child, shape)
        return tuple(shape)

    def _walk(self, shape: Shape, prefix: str = "") -> Iterator[tuple[str, Layer, Shape]]:
        for name, child in self._children:
            yield from child._walk(shape, f"{prefix}{name}.")
            shape = tuple(child.output_shape(shape))

    def _input(self, plan: Plan, shape: Shape, needs_gradient: bool) -> Value:
        first = self._children[0][1] if self._children else Layer()
        return first._input(plan, shape, needs_gradient)

    def _lower(self, plan: Plan, x: Value) -> Value:
        return _lower_in_order(plan, x, "", self)


def _unnested(name: str, layer: Layer) -> Iterator[Named]:
    if isinstance(layer, Chain):
        for child_name, child in layer._children:
            yield from _unnested(f"{name}.{child_name}".lstrip("."), child)
    else:
        yield name, layer


def _lower_in_order(plan: Plan, x: Value, name: str, layer: Layer) -> Value:
    todo = list(_unnested(name, layer))
    # ReLU commutes with taking a maximum, and has less to do after it.
    for i in range(len(todo) - 1):
        this, after = todo[i][1], todo[i + 1][1]
        pooling = isinstance(after, MaxPool2d) and after.dilation == (1, 1)
        if isinstance(this, ReLU) and pooling:
            todo[i], todo[i + 1] = todo[i + 1], todo[i]

    def peek() -> Layer | None:
        return todo[0][1] if todo else None

    def take(kind: type) -> Any:
        return todo.pop(0)[1] if isinstance(peek(), kind) else None

    while todo:
        name, layer = todo.pop(0)
        flattening = isinstance(layer, Flatten)
        if flattening and isinstance(reader := peek(), Linear) and reader._reads_image(plan, x):
            continue
        plan.name = f"{name} {type(layer).__name__}".strip()
        if isinstance(layer, Conv2d):
            norm = None if plan.training else take(BatchNorm)
            pool = take(MaxPool2d) if layer._can_pool(peek(), x.shape) else None
            x = layer._lower(plan, x, take(ReLU) is not None, norm, pool)
        elif isinstance(layer, Linear | BatchNorm | MaxPool2d):
            x = layer._lower(plan, x, take(ReLU) is not None)
        elif isinstance(layer, Residual):
            x = layer._lower(plan, x, take(ReLU) is not None, name)
        else:
            x = layer._lower(plan, x)
    return x


class Residual(Container):
    """body(x) + shortcut(x). Without a shortcut, body(x) + x."""

    def __init__(self, body: Layer, shortcut: Layer | None = None) -> None:
        branches = (
            [("body", body)] if shortcut is None else [("body", body), ("shortcut", shortcut)]
        )
        super().__init__(branches)

    @property
    def body(self) -> Layer:
        return self._children[0][1]

    @property
    def shortcut(self) -> Layer | None:
        return dict(self._children).get("shortcut")

    def config(self) -> dict[str, Any]:
        return {"body": self.body, "shortcut": self.shortcut}

    def output_shape(self, shape: Shape) -> Shape:
        body, other, *_ = [*(_output_of(*child, shape) for child in self._children), tuple(shape)]
        if body != other:
            source = "its input is" if self.shortcut is None else "its shortcut gives"
            raise ValueError(f"Residual's body gives {body}, but {source} {other}")
        return body

    def _walk(self, shape: Shape, prefix: str = "") -> Iterator[tuple[str, Layer, Shape]]:
        for name, child in self._children:
            yield from child._walk(shape, f"{prefix}{name}.")

    def _lower(self, plan: Plan, x: Value, relu: bool = False, name: str = "") -> Value:
        label = plan.name
        branches = [
            _lower_in_order(plan, x, f"{name}.{branch}".lstrip("."), child)
            for branch, child in self._children
        ]
        a, b, *_ = *branches, x
        plan.name = label
        y = plan.pointwise(plan.kernels.ADD_RELU if relu else plan.kernels.ADD, a, b, "")

        def add_backward(dy: Value) -> None:
            plan.send(a, dy)
            plan.send(b, dy)

        plan.on_backward(y, add_backward, relu=relu)
        return y
