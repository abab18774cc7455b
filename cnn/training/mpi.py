"""Data-parallel training over mpi4py."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from cnn.core.arrays import Array
from cnn.core.extras import require
from cnn.core.runtime import get_num_threads
from cnn.models.sequential import Sequential
from cnn.nn.losses import CrossEntropyLoss, Loss
from cnn.nn.optim import Optimizer
from cnn.training.step import Stepper
from cnn.training.team import Team

T = TypeVar("T")

PATIENCE_SECONDS = 2.0  # how long a failing rank waits to see whether all fail


class MpiTeam(Team):
    """The ranks of an mpi4py communicator."""

    def __init__(self, communicator: Any) -> None:
        self.mpi = require("mpi4py.MPI", extra="mpi")
        self.communicator = communicator
        self.rank, self.size = communicator.rank, communicator.size

    @classmethod
    def world(cls) -> "MpiTeam":
        return cls(require("mpi4py.MPI", extra="mpi").COMM_WORLD)

    def stepper(self, model: Sequential, optimizer: Optimizer, loss: Loss) -> Any:
        return SharedStepper(self, model, optimizer, loss)

    def total(self, values: Array) -> Array:
        result = np.array(values)
        self.communicator.Allreduce(self.mpi.IN_PLACE, result)
        return result

    def share_statistics(self, model: Sequential) -> None:
        state = model.state_dict()
        keys = [key for key in state if key.endswith(("running_mean", "running_var"))]
        for key in keys:  # float64 leaves a frozen layer's statistics exactly as they are
            state[key] = (self.total(state[key].astype(np.float64)) / self.size).astype(np.float32)
        if keys:
            model.load_state_dict(state)

    def from_leader(self, work: Callable[[], T]) -> T:
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except Exception as error:
                outcome = error
        shared = self.communicator.bcast(outcome)
        if isinstance(shared, Exception):
            raise outcome or shared
        result: T = shared
        return result

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Ends the job if this rank fails alone, as the others would wait for it for ever.

        An error that every rank meets, such as a wrong path, is raised by rank 0 only.
        """
        failures = self.communicator.Dup()
        try:
            yield
        except BaseException as error:
            everyone, deadline = failures.Ibarrier(), time.monotonic() + PATIENCE_SECONDS
            while not everyone.Test():
                if time.monotonic() > deadline:
                    cause = f"{type(error).__name__}: {error}"
                    print(f"error on rank {self.rank}: {cause}", file=sys.stderr, flush=True)
                    time.sleep(0.5)  # mpiexec drops what it has not passed on by the abort
                    self.communicator.Abort(1)
                time.sleep(0.01)
            if self.rank == 0:
                raise
            raise SystemExit(1) from None

    def threads_each(self) -> int:
        """This rank's part of its machine's cores."""
        neighbours = self.communicator.Split_type(self.mpi.COMM_TYPE_SHARED).size
        return int(max(1, min(get_num_threads(), (os.cpu_count() or 1) // neighbours)))


class SharedStepper:
    """Takes this rank's share of a batch, and updates by the gradient of the whole batch."""

    def __init__(self, team: MpiTeam, model: Sequential, optimizer: Optimizer, loss: Loss) -> None:
        self.team = team
        self.correct = 0
        self._step = Stepper(model, optimizer, loss, exchange=self._exchange)
        assert model.input_shape is not None
        self._least = model.min_batch(model.input_shape) * team.size
        self._sums = loss.config().get("reduction") == "sum"
        self._masses = None  # what a sample of each class counts for in the mean, if not the same
        if isinstance(loss, CrossEntropyLoss) and (loss.weight or loss.ignore_index >= 0):
            classes = np.arange(model.output_shape(model.input_shape)[0])
            self._masses = np.where(classes == loss.ignore_index, 0, loss.weight or 1)
        self._weight = 1.0
        self._packed = np.empty(0, np.float32)
        self._views: list[Array] = []

    def __call__(self, x: Array, y: Array) -> float:
        rank, size, count = self.team.rank, self.team.size, len(x)
        edges = [count * member // size for member in range(size + 1)]
        mine = slice(edges[rank], edges[rank + 1])
        divided, mass, total = count >= self._least, mine.stop - mine.start, count
        if divided and self._masses is not None:
            masses = np.add.reduceat(self._masses[y], edges[:-1]).tolist()
            divided, mass, total = all(masses), masses[rank], sum(masses)  # or a mean is 0 / 0
        if divided:
            self._weight = 1 if self._sums else mass / total
        else:  # every rank takes the whole batch
            mine, self._weight = slice(None), 1 / size
        loss = self._step(x[mine], y[mine])
        self.correct = self._step.correct if divided or rank == 0 else 0
        return loss * self._weight

    def _exchange(self, gradients: list[Array]) -> None:
        # One message a step: a network charges its latency for each.
        sizes = [gradient.size for gradient in gradients]
        if sizes != [view.size for view in self._views]:
            self._packed = np.empty(sum(sizes), np.float32)
            self._views = np.split(self._packed, np.cumsum(sizes)[:-1])
        for gradient, view in zip(gradients, self._views, strict=True):
            np.multiply(gradient.reshape(-1), self._weight, out=view)
        self.team.communicator.Allreduce(self.team.mpi.IN_PLACE, self._packed)
        for gradient, view in zip(gradients, self._views, strict=True):
            gradient.reshape(-1)[:] = view
