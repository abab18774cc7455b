"""Records the nodes that a `forward` makes, while it runs on symbolic tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np

from cnn.core import size
from cnn.core.parameter import Parameter
from cnn.graph.node import Node
from cnn.graph.shapes import shape_of

_LIBRARIES = "cnn", "numpy", "torch"


class TraceError(ValueError):
    """A `forward` does something that a graph cannot hold."""


def users_line(frames: Sequence[tuple[FrameType, int]]) -> str:
    """The innermost of these frames, outermost first, that is the user's: its place and text."""
    import linecache

    for frame, number in reversed(frames):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            text = linecache.getline(path := frame.f_code.co_filename, number).strip()
            return f"\n  {path}, line {number}: {text}".rstrip(": ")
    return ""


@dataclass
class Call:
    """One use of a layer. `nodes` are the places in the trace of all that it made."""

    name: str
    layer: Any
    inputs: list[Node]
    plain: bool  # those were its only arguments
    outputs: list[Node] = field(default_factory=list)
    nodes: range = range(0)
    inner: list["Call"] = field(default_factory=list)
    closed: bool = False  # its nodes were replaced by one


@dataclass
class Trace:
    training: bool
    names: Mapping[int, str]  # of the model's layers, by their ids
    closed: frozenset[int] | None = None  # the layers to keep as one node each, when saving
    nodes: list[Node] = field(default_factory=list)
    guards: list[size.Size] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # in the order that they begin
    scopes: list[Call] = field(default_factory=list)  # those that have not returned yet
    kind: str = ""
    asked_mode: bool = False
    # The layers whose input size was open, by id, with the size and weights that they now get.
    sized: dict[int, tuple[Any, int, dict[str, Parameter]]] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        tokens = current.set(self), size.guards.set(self.guards)
        try:
            yield
        finally:
            current.reset(tokens[0])
            size.guards.reset(tokens[1])

    def emit(
        self,
        op: str,
        inputs: Sequence[Node],
        weights: Mapping[str, Parameter],
        arguments: Mapping[str, Any],
    ) -> Node:
        name = self.scopes[-1].name if self.scopes else ""
        node = Node(op, tuple(inputs), {}, dict(weights), (), name, self.kind)
        for key, given in arguments.items():
            value = _plain(given)
            node.arguments[key] = size.value_of(value)
            if size.holds_size(value):
                node.symbolic[key] = value
        node.shape = shape_of(node)
        if op == "batch_norm" and self.closed is None and weights["running_mean"].frozen:
            node.arguments["from_batch"] = False
        if not self.training and (op == "dropout" or node.arguments.get("from_batch")):
            raise TraceError(
                f"{op} is asked to train during inference, which changes no state and draws "
                "nothing: pass training=self.training"
            )
        self.nodes.append(node)
        return node


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def active() -> Trace:
    if (trace := current.get()) is None:
        raise TypeError(
            "this works on the tensors inside a Module's forward: for arrays, use a layer or NumPy"
        )
    return trace
