"""What every whole network has beyond a layer: an input shape, a seed, a summary and parts."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from cnn.core import draws
from cnn.core.arguments import Shape, choice, sample_shapes, whole_number
from cnn.core.arrays import as_batches
from cnn.core.parameter import Parameter
from cnn.graph import shapes
from cnn.graph.node import Graph
from cnn.graph.trace import current
from cnn.models.recording import last_call
from cnn.nn.base import Layer, new_runner
from cnn.nn.containers import Container
from cnn.nn.tracing import trace_layer
from cnn.nn.tree import part_copies
from cnn_ext.engine import MAX_PORTS

PRECISIONS = ("float32", "bfloat16", "auto")


class Finished(type):
    """A subclass's constructor adds its layers after ours has run, so they are checked later."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        with draws.seed_scope():
            network = super().__call__(*arguments, **keywords)
        network._finish()
        return network

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        return inspect.signature(functools.partial(cls.__init__, None))


class Network(Container, metaclass=Finished):
    """With `input_shape`, the shape of one sample, sizes are worked out and checked at once.

    `seed` fixes the weights that are still to be drawn, and the dropout masks.
    """

    input_shape: Any = None  # a shape or, for several inputs, a tuple of them
    seed: int | None = None
    _is_finished = False

    def __init__(self, input_shape: Sequence[Any] | None = None, seed: int | None = None) -> None:
        self.seed = None if seed is None else whole_number("seed", seed, 0, 2**64 - 1)
        draws.follow(self.seed, stream=2)
        if input_shape is not None:
            self._set_input_shape(sample_shapes("input_shape", input_shape))

    def _set_input_shape(self, given: Sequence[Shape]) -> None:
        vars(self)["input_shape"] = tuple(given) if len(given) > 1 else given[0]

    def _finish(self) -> None:
        vars(self)["_is_finished"] = True
        self._hand_out_seeds()
        if self.input_shape is not None and current.get() is None:
            self.graph()

    def _hand_out_seeds(self) -> None:
        if self.seed is not None:
            for index, (_, leaf) in enumerate(self._leaves()):
                leaf._seed.value = leaf._seed.value or (self.seed, index)
            for index, (_, layer) in enumerate(self._layers()):
                layer._seed.value = layer._seed.value or (self.seed, index, 1)
        else:
            part_copies(layer._seed for layer in self.modules() if "_stream" in layer._parameters)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("seed", "input_shape") and isinstance(value, Layer):
            raise AttributeError(f"every model has its {name}: keep this under another name")
        super().__setattr__(name, value)

    def apply(self, fn: Callable[[Layer], object]) -> Self:
        """Calls `fn` on each layer, a container after those in it. Its draws follow `seed`."""

        def visit(layer: Layer) -> None:
            for child in list(layer.children()):
                visit(child)
            fn(layer)

        with draws.seed_scope():
            draws.follow(self.seed, stream=3)
            visit(self)
        return self

    def add_module(self, name: str, module: Layer) -> None:
        super().add_module(name, module)
        if self._is_finished:
            self._hand_out_seeds()

    @property
    def precision(self) -> str:
        """Of the operands of convolutions. Weights, sums and results are always float32."""
        return self._precision

    @precision.setter
    def precision(self, value: str) -> None:
        if choice("precision", value, *PRECISIONS) != self._precision:
            self._precision = value

    def _shapes(self, given: Sequence[Any] | None, purpose: str) -> tuple[Shape, ...]:
        if given is None and (given := self.input_shape) is None:
            raise ValueError(f"{purpose} needs the shape of a sample: pass input_shape=(1, 28, 28)")
        return sample_shapes("input_shape", given)

    def _inference_graph(self) -> Graph:
        """`graph()`, shared with the plans, and so only to be read."""
        return self._runner.traced(self, self._shapes(None, "a graph"), False).graph

    def _built(self, purpose: str) -> tuple[Shape, ...]:
        self.graph(*(shapes := self._shapes(None, purpose)))
        return shapes

    def graph(self, *shapes: Sequence[int], training: bool = False) -> Graph:
        """The graph for one sample of each input, by default of `input_shape`."""
        self._hand_out_seeds()
        graph = super().graph(*(shapes or self._shapes(None, "a graph")), training=training)
        if self.input_shape is None:
            self._set_input_shape([node.shape for node in graph.inputs])
        return graph

    def build(self, shape: Sequence[Any]) -> None:
        """Fixes `input_shape`, and with it the sizes that were left open."""
        self._runner.traced(self, given := sample_shapes("the shape", shape), False)
        self._set_input_shape(given)

    def activations(self, x: Any, names: str | Iterable[str] | None = None) -> Any:
        """In inference, a list of each child's output or, by name, those of any layers in it."""
        batches = as_batches(self._inputs(x))
        self.graph(*(given := [batch.shape[1:] for batch in batches]))
        if names is None:
            calls = trace_layer(self, given, False)[1].calls
            wanted = [*dict.fromkeys(call.name for call in calls if call.name in self._children)]
        else:
            wanted = [names] if isinstance(names, str) else list(names)
        outputs, room = [], MAX_PORTS - len(batches)
        for start in range(0, len(wanted), room):
            outputs += new_runner().infer(Probe(self, wanted[start : start + room]), (*batches,))
        if isinstance(names, str):
            return outputs[0]
        return outputs if names is None else dict(zip(wanted, outputs, strict=True))

    def summary(self, input_shape: Sequence[Any] | None = None) -> str:
        """A table of each layer's output shape, trainable parameters and FLOPs for one sample."""
        self.graph(*(given := self._shapes(input_shape, "summary")))
        graph, trace = trace_layer(self, given, False)
        rows = [("", "layer", "output", "parameters", "FLOPs"), ("", "input", _by(given), "", "")]
        counted: set[object] = set()
        for call in trace.calls:
            layer, nodes = call.layer, graph.nodes[call.nodes.start : call.nodes.stop]
            own = [p for p in layer._parameters.values() if p.learned and p not in counted]
            counted.update(own)
            count = sum(parameter.size for parameter in own)
            work = sum(shapes.flops(node) for node in nodes if node.name == call.name)
            if call.name or count or work:
                text = layer._kind if layer._children or not call.name else repr(layer)
                text = "  " * call.name.count(".") + text + " frozen" * bool(count and layer.frozen)
                figures = [f"{figure:,}" if figure else "" for figure in (count, work)]
                rows.append((call.name, text, _by(n.shape for n in call.outputs), *figures))  # type: ignore[arg-type]
        total = sum(p.size for p in {*self._named_parameters().values()} if p.learned)
        rows.append(("", "total", "", f"{total:,}", f"{sum(map(shapes.flops, graph.nodes)):,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "{:<%d}  {:<%d}  {:>%d}  {:>%d}  {:>%d}" % tuple(widths)  # noqa: UP031
        return "\n".join(layout.format(*row).rstrip() for row in rows)


@dataclass
class Probe:
    """The outputs of some layers of `network`, in the form that a `Runner` takes."""

    network: Network
    names: list[str]

    def graph(self, *shapes: Shape, training: bool = False) -> Graph:
        graph, trace = trace_layer(self.network, shapes, training)
        calls = [last_call(self.network, trace, name) for name in self.names]
        return replace(graph, outputs=[call.outputs[0] for call in calls], several=True)

    def _trainable(self) -> dict[str, Parameter]:
        return {}


def _by(given: Iterable[Shape]) -> str:
    return ", ".join("×".join(map(str, shape)) for shape in given)
