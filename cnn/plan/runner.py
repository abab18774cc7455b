"""Keeps a layer's plans, a bounded number of them, and runs batches through the right one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from cnn.core import runtime
from cnn.core.arguments import Shape
from cnn.core.arrays import FLOAT32, Array, as_batch, as_port, check_size
from cnn.core.runtime import clock
from cnn.plan.sessions import Inference, Training, largest_inference_batch
from cnn.plan.views import View, inference_view, training_view

if TYPE_CHECKING:
    from cnn.nn.base import Layer

MAX_PLANS = 8
MAX_SHORTCUTS = 512
SPARE_BYTES = 16 << 20  # of training plans that are kept beside the newest


class HasBytes(Protocol):
    bytes: int


Session = TypeVar("Session", bound=HasBytes)


class PlanCache(Generic[Session]):
    """The newest training plans. It empties when copied, or when a plan's premises change."""

    def __init__(self) -> None:
        self._sessions: dict[Hashable, Session] = {}
        self._structure = clock.structure

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PlanCache, ()

    def get(self, key: Hashable, make: Callable[[], Session]) -> Session:
        sessions = self._sessions
        if self._structure != clock.structure:
            sessions.clear()
            self._structure = clock.structure
        if (session := sessions.get(key)) is None:
            with runtime.lock:
                while len(sessions) >= MAX_PLANS or (
                    sum(kept.bytes for kept in sessions.values()) > SPARE_BYTES
                ):
                    del sessions[next(iter(sessions))]
                session = sessions[key] = make()
        return session


class Pending(NamedTuple):
    """A forward pass that waits for its backward pass. An empty batch has no session."""

    session: Training | None
    input_shape: Shape
    output_shape: Shape
    view: View


class Runner:
    def __init__(self) -> None:
        self._training: PlanCache[Training] = PlanCache()
        self._pending: Pending | None = None
        # A thread takes a session out of its list while it runs, so threads never share one.
        self._idle: dict[tuple[int, Shape], list[Inference]] = {}
        self._shortcuts: dict[Hashable, tuple[list[Inference], Shape]] = {}
        self._structure = clock.structure

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Runner, ()

    def infer(self, layer: Layer, x: ArrayLike) -> Array:
        """A shape that was seen before skips every check: small models take microseconds."""
        if type(x) is np.ndarray and self._structure == clock.structure and x.flags.aligned:
            try:
                idle, shape = self._shortcuts[x.shape, x.dtype]
                session = idle.pop()
            except LookupError:
                pass
            else:
                if session.checked != clock.weights:
                    session.refresh()
                y = np.empty(shape, FLOAT32)
                session.program.run(shape[0], x, y)
                idle.append(session)
                return y
        return self._infer_anything(layer, x)

    def _infer_anything(self, layer: Layer, values: ArrayLike) -> Array:
        batch = as_batch(values)
        shape = (len(batch), *layer.output_shape(batch.shape[1:]))
        y = np.empty(check_size(shape), FLOAT32)
        if not len(batch):
            return y
        x = inference_view(layer, batch).of(batch)
        # Capacities go up in powers of four, so that any mix of batch sizes needs few plans.
        capacity = 4 ** (((len(x) - 1).bit_length() + 1) // 2)
        capacity = min(capacity, largest_inference_batch(layer, x.shape[1:]))
        idle, session = self._take_session(layer, capacity, x.shape[1:])
        session.refresh()
        results = as_port(y.reshape(len(y), *session.output_shape), FLOAT32)
        for start in range(0, len(x), capacity):
            chunk = as_port(x[start : start + capacity], FLOAT32)
            session.program.run(len(chunk), chunk, results[start : start + capacity])
        idle.append(session)
        direct = x.dtype in (FLOAT32, np.uint8) and x is batch and max(x.ndim, y.ndim) <= 4
        if direct and len(x) <= capacity:
            if len(self._shortcuts) >= MAX_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[x.shape, x.dtype] = idle, y.shape
        return y

    def _take_session(
        self, layer: Layer, capacity: int, shape: Shape
    ) -> tuple[list[Inference], Inference]:
        with runtime.lock:
            key = capacity, shape
            if self._structure != clock.structure:
                self._idle.clear()
                self._shortcuts.clear()
                self._structure = clock.structure
            if key not in self._idle and len(self._idle) >= MAX_PLANS:
                self._idle.pop(next(iter(self._idle))).clear()
                self._shortcuts.clear()
            idle = self._idle.setdefault(key, [])
            with contextlib.suppress(IndexError):
                return idle, idle.pop()
            return idle, Inference(layer, capacity, shape)

    def forward(self, layer: Layer, values: ArrayLike) -> Array:
        batch = as_batch(values)
        shape = (len(batch), *layer.output_shape(batch.shape[1:]))
        if not len(batch):
            layer._build(batch.shape[1:])
            self._pending = Pending(None, batch.shape, shape, View())
            return np.empty(shape, FLOAT32)
        view, self._pending = training_view(layer, batch), None
        x = view.of(batch)

        def start() -> Training:
            layer._build(batch.shape[1:])
            return Training(layer, x.shape, planar=view.planar)

        session = self._training.get((x.shape, view.planar), start)
        y = view.restore(session.forward(x), shape)
        self._pending = Pending(session, batch.shape, shape, view)
        return y

    def backward(self, layer: Layer, values: ArrayLike) -> Array:
        if self._pending is None:
            name = type(layer).__name__
            raise RuntimeError(f"{name}.backward needs a training pass first: call forward(x)")
        session, input_shape, output_shape, view = self._pending
        dy = as_batch(values, "dy")
        if dy.dtype.kind != "f":
            raise TypeError(f"dy has dtype {dy.dtype}, but a gradient must hold floats")
        if dy.shape != output_shape:
            raise ValueError(f"dy has shape {dy.shape}, but forward returned {output_shape}")
        if session is not None:
            return view.restore(session.backward(view.of(dy)), input_shape)
        for parameter in layer._trainable().values():
            parameter.last_gradient = np.zeros(parameter.shape, FLOAT32)
        return np.empty(input_shape, FLOAT32)
