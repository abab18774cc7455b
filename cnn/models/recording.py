"""A traced `forward` as plain data, which can be saved and replayed without its class.

A recording is a list of steps, which number the nodes in order. A step is an operator, the call
of one of our layers by its name, or a block of steps that another Module's `forward` made. Sizes
are kept as formulas, so the replay fits any image size that passes the guards.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cnn.core.arguments import Shape
from cnn.core.parameter import Parameter
from cnn.core.size import FORMULAS, Size
from cnn.graph import trace as tracing
from cnn.graph.node import Graph, Node
from cnn.graph.tensor import Tensor
from cnn.graph.trace import Call, Trace
from cnn.nn.base import Layer
from cnn.nn.containers import Chain, Residual
from cnn.nn.tracing import call_layer, trace_layer

Recording = dict[str, Any]
Step = dict[str, Any]


def is_declared(layer: Layer) -> bool:
    """Whether classes of ours and their arguments say all that `layer` does, or it is NumPy's."""
    if layer._has_users_forward or not layer._is_container:
        return not layer._has_users_forward
    ours = isinstance(layer, Chain | Residual) and not layer._parameters
    return ours and all(map(is_declared, layer.children()))


def last_call(network: Layer, trace: Trace, name: str) -> Call:
    layer = network.get_submodule(name)
    if calls := [call for call in trace.calls if call.layer is layer and len(call.outputs) == 1]:
        return calls[-1]
    raise ValueError(f"layer {name} is never called, or does not give one tensor")


def record(
    network: Layer, shapes: Sequence[Shape], until: str | None = None, after: str | None = None
) -> dict[str, Recording]:
    """For inference and, if that differs, for training: all, or up to or after a named layer."""
    cut = until or after or ""
    closed = frozenset(
        id(layer)
        for prefix, layer in network._layers()
        if not cut.startswith(prefix) and is_declared(layer)
    )
    recordings = {}
    for mode in "inference", "training":
        graph, trace = trace_layer(network, shapes, mode == "training", closed)
        if cut:
            (node,) = last_call(network, trace, cut).outputs
            _cut(graph, node, keep_start=after is None)
        try:
            recordings[mode] = _Writer(network, graph).write(trace.calls[0], trace.nodes)
        except KeyError:
            raise ValueError(f"what follows layer {cut} also reads what came before it") from None
        if not trace.asked_mode:
            break
    return recordings


def _cut(graph: Graph, node: Node, *, keep_start: bool) -> None:
    place = graph.nodes.index(node) + 1
    if keep_start:
        graph.nodes, graph.outputs, graph.several = graph.nodes[:place], [node], False
    else:
        sources = [one for one in graph.nodes[:place] if one.op in ("weight", "constant")]
        graph.inputs, graph.nodes = [node], [node, *sources, *graph.nodes[place:]]


class _Writer:
    def __init__(self, network: Layer, graph: Graph) -> None:
        self.graph, self.kept = graph, set(graph.nodes) - set(graph.inputs)
        self.numbers = {node: number for number, node in enumerate(graph.inputs)}
        self.keys = {p: key for key, p in reversed(network._named_parameters().items())}
        self.guards: dict[Node, list[Size]] = {}  # under the last node that each asks about
        order = {node: place for place, node in enumerate(graph.nodes)}
        for guard in graph.guards:
            if (nodes := set(_nodes_in(guard))) and nodes <= order.keys():
                self.guards.setdefault(max(nodes, key=order.__getitem__), []).append(guard)

    def write(self, root: Call, nodes: list[Node]) -> Recording:
        steps = [step for node in self.graph.inputs for step in self._guards(node)]
        return {
            "shapes": [list(node.shape) for node in self.graph.inputs],
            "steps": steps + self._block(root, nodes),
            "outputs": [self.numbers[node] for node in self.graph.outputs],
            "several": self.graph.several,
        }

    def _block(self, call: Call, nodes: list[Node]) -> list[Step]:
        steps, place = [], call.nodes.start
        for inner in [*(one for one in call.inner if not one.closed), None]:
            for node in nodes[place : inner.nodes.start if inner else call.nodes.stop]:
                steps += [self._step(node), *self._guards(node)] if node in self.kept else []
            if inner:
                inputs, body = self._numbers(inner.inputs), self._block(inner, nodes)
                plain = inner.plain and len(inputs) == len(inner.inputs)
                block = {"block": inner.name, "inputs": inputs, "plain": plain, "steps": body}
                steps += [block | {"outputs": self._numbers(inner.outputs)}] * bool(body)
                place = inner.nodes.stop
        return steps

    def _numbers(self, nodes: list[Node]) -> list[int]:
        return [self.numbers[node] for node in nodes if node in self.numbers]

    def _step(self, node: Node) -> Step:
        inputs = [self.numbers[source] for source in node.inputs]
        self.numbers[node] = len(self.numbers)
        if node.op == "layer":
            return {"layer": node.name, "inputs": inputs}
        if node.op == "numpy":
            raise ValueError(f"a NumPy layer in {node.name or 'the model'} must be an attribute")
        arguments = {name: self._plain(v) for name, v in (node.arguments | node.symbolic).items()}
        weights = {
            name: self.keys.get(weight) or {"values": weight.value.tolist()}
            for name, weight in node.weights.items()
        }
        return {"op": node.op, "inputs": inputs, "arguments": arguments, "weights": weights}

    def _guards(self, node: Node) -> list[Step]:
        steps = [{"guard": self._plain(g), "value": g.value} for g in self.guards.get(node, ())]
        return list({repr(step): step for step in steps}.values())

    def _plain(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return [self._plain(item) for item in value]
        if not isinstance(value, Size):
            return value
        if value.op == "size":
            return {"size": [self.numbers[value.operands[0]], value.operands[1]]}
        return {value.op: self._plain(value.operands)}


def _nodes_in(size: Any) -> Iterator[Node]:
    if isinstance(size, Node):
        yield size
    for operand in size.operands if isinstance(size, Size) else ():
        yield from _nodes_in(operand)


def replay(
    network: Layer, recording: Recording, inputs: Sequence[Tensor], holders: Mapping[str, Layer]
) -> Any:
    """Within a trace, what the recorded `forward` gives for `inputs`.

    `holders` are the Modules that the blocks stand for. A layer that has replaced one is called.
    """
    if len(inputs) != len(recording["shapes"]):
        raise ValueError(f"the model takes {len(recording['shapes'])} inputs, not {len(inputs)}")
    reader = _Reader(network, recording, holders, [Tensor.of(x).node for x in inputs])
    try:
        reader.run(recording["steps"])
        outputs = reader.tensors(recording["outputs"])
        return outputs if recording["several"] else outputs[0]
    except (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the recorded forward does not fit the layers ({error!r})") from error


def check_new_layers(
    network: Layer, recordings: Iterable[Recording], holders: Mapping[str, Layer]
) -> None:
    """Refuses a layer that was put in after the recording, at a place that it never calls."""
    new = [name for name, layer in network.named_modules() if layer is not holders.get(name)]
    steps = [step for one in recordings for step in _all_steps(one["steps"])] if new else []
    called = {step["layer"] for step in steps if "layer" in step}
    blocks = {step["block"] for step in steps if "block" in step}
    keys = {key for step in steps for key in step.get("weights", {}).values() if type(key) is str}
    whole, used = called | blocks.intersection(new), called | blocks | keys
    for name in filter(None, new):
        within = any(f"{name}.".startswith(f"{other}.") for other in whole)
        if not within and not any(other.startswith(f"{name}.") for other in used):
            raise ValueError(
                f"layer {name} would never run, as the recorded forward calls nothing by that "
                "name: change the original model instead, and convert or save it again"
            )


def _all_steps(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from _all_steps(step.get("steps", []))


class _Reader:
    def __init__(
        self, network: Layer, recording: Recording, holders: Mapping[str, Layer], inputs: list[Node]
    ) -> None:
        self.network, self.holders, self.trace = network, holders, tracing.active()
        self.shapes = [tuple(shape) for shape in recording["shapes"]]
        self.nodes: dict[int, Node] = dict(enumerate(inputs))
        self.count = len(inputs)

    def tensors(self, numbers: list[int]) -> tuple[Tensor, ...]:
        return tuple(Tensor(self.nodes[number]) for number in numbers)

    def run(self, steps: list[Step]) -> None:
        for step in steps:
            if "guard" in step:
                self._check(step)
            elif "block" in step:
                self._block(step)
            else:
                self.nodes[self.count] = self._node(step)
                self.count += 1

    def _node(self, step: Step) -> Node:
        if "layer" in step:
            layer = self.network.get_submodule(step["layer"])
            return Tensor.of(layer(*self.tensors(step["inputs"]))).node
        weights = {
            name: self.network.get_parameter(key)
            if isinstance(key, str)
            else Parameter.buffer(np.array(key["values"], np.float32))
            for name, key in step["weights"].items()
        }
        arguments = {name: self._value(value) for name, value in step["arguments"].items()}
        return self.trace.emit(
            step["op"], [self.nodes[n] for n in step["inputs"]], weights, arguments
        )

    def _block(self, step: Step) -> None:
        layer, inputs = self.network.get_submodule(step["block"]), self.tensors(step["inputs"])
        if layer is self.holders.get(step["block"]):

            def forward(*_: Any, **__: Any) -> tuple[Tensor, ...]:
                self.run(step["steps"])
                return self.tensors(step["outputs"])

            options = {} if step["plain"] else {"others": True}  # for a recording of this replay
            call_layer(self.trace, layer, forward, inputs, options, may_close=False)
        elif not step["plain"] or len(step["outputs"]) != 1:
            raise ValueError(
                f"layer {step['block']} cannot be replaced: it was called with more than tensors, "
                "or did not give one tensor"
            )
        else:
            (number,) = step["outputs"]
            self.count += _count(step["steps"])
            self.nodes[number] = Tensor.of(layer(*inputs)).node

    def _check(self, step: Step) -> None:
        if self._value(step["guard"]).fixed() != step["value"]:
            traced, given = (
                " and ".join(map(str, shapes))
                for shapes in (self.shapes, (self.nodes[i].shape for i in range(len(self.shapes))))
            )
            raise ValueError(
                f"this forward was recorded for samples of shape {traced}, and its Python code "
                f"chose a path or fixed a number by their size, which {given} does not fit: resize "
                "the input, or save the original model again with that input_shape"
            )

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._value, value))
        if not isinstance(value, dict):
            return value
        ((op, operands),) = value.items()
        if op == "size":
            return Size("size", (self.nodes[operands[0]], operands[1]))
        numbers = self._value(operands)
        if op not in FORMULAS or not all(isinstance(one, Size | int | float) for one in numbers):
            raise TypeError(f"{op} is no formula of numbers")
        return Size.of(op, *numbers)


def _count(steps: list[Step]) -> int:
    return sum("block" not in step and "guard" not in step for step in _all_steps(steps))
