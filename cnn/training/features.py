"""A frozen body's features, computed once so that the epochs run only the rest of the model."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cnn.core.parameter import Parameter
from cnn.graph.node import Node, in_order
from cnn.models.module import Module
from cnn.nn.tracing import trace_layer
from cnn.training.samples import Samples
from cnn.training.sources import Arrays

MAX_FEATURE_BYTES = 1 << 29

Body = tuple[str, tuple[tuple[Parameter, int], ...]]  # its last layer, and its weights' versions


@dataclass(frozen=True)
class Learner:
    """What the steps run on: the model and its samples, or the rest of it and their features."""

    model: Module
    training: Samples
    validation: Samples | None
    body: Body | None = None

    def after(self, body: Body) -> "Learner":
        front, held = self.model.up_to(body[0]), self.validation
        training, validation = _features(front, self.training), held and _features(front, held)
        return Learner(self.model.from_after(body[0]), training, validation, body)

    def frozen_body(self) -> Body | None:
        """The longest start of the model that never changes, and that hides the input behind it."""
        samples = [part for part in (self.training, self.validation) if part]
        if not any(p.frozen for p in self.model._named_parameters().values()) or not all(
            isinstance(part.source, Arrays) and part.source.labels is not None for part in samples
        ):
            return None
        room = MAX_FEATURE_BYTES // 4 // sum(map(len, samples))
        training, inference = (_bodies(self.model, mode) for mode in (True, False))
        for name, nodes in training.items():
            weights = tuple((p, p.version) for node in nodes for p in node.weights.values())
            alike = _outline(nodes) == _outline(inference.get(name, []))
            if weights and alike and nodes[-1].size <= room:
                return name, weights
        return None


def _bodies(model: Module, training: bool) -> dict[str, list[Node]]:
    """The nodes up to each layer at which the model could be cut, the last layer first."""
    graph, trace = trace_layer(model, model._shapes(None, "training"), training)
    first = next((i for i, node in enumerate(graph.nodes) if _varies(node)), 0)
    calls = [c for c in trace.calls if len(c.outputs) == 1 and c.nodes.stop <= first and c.name]
    bodies = {}
    for call in sorted(calls, key=lambda call: -call.nodes.stop):
        body = set(nodes := in_order(call.outputs))
        read = {source for node in graph.nodes if node not in body for source in node.inputs}
        alone = (read | {*graph.outputs}) & body == {*call.outputs} and body >= {*graph.inputs}
        if alone and sum(other.layer is call.layer for other in trace.calls) == 1:
            bodies[call.name] = nodes
    return bodies


def _outline(nodes: list[Node]) -> list[object]:
    places = {node: place for place, node in enumerate(nodes)}
    return [(n.op, n.arguments, n.weights, [*map(places.get, n.inputs)]) for n in nodes]


def _varies(node: Node) -> bool:
    learns = any(parameter.trainable for parameter in node.weights.values())
    return learns or node.op == "dropout" or bool(node.arguments.get("from_batch"))


def _features(body: Module, samples: Samples) -> Samples:
    shape = body.graph().outputs[0].shape
    features, targets, done = np.empty((len(samples), *shape), np.float32), [], 0
    for inputs, encoded in samples.blocks(4 * math.prod(shape)):
        features[done : done + len(encoded)] = body(*body._inputs(inputs))
        targets.append(encoded)
        done += len(encoded)
    source = Arrays((features,), np.concatenate(targets), "the features")
    return replace(samples, source=source, rows=np.arange(done), see=np.asarray, names=None)
