"""Data-parallel training over mpi4py."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from cnn.core.arrays import Array
from cnn.core.extras import require
from cnn.core.parameter import Parameter
from cnn.core.runtime import cpu_quotas, get_num_threads, set_num_threads
from cnn.models.network import Network
from cnn.nn.losses import Loss
from cnn.nn.optim import Optimizer
from cnn.tasks.categorical import masses
from cnn.training.samples import Inputs
from cnn.training.team import Team, stepper_for

T = TypeVar("T")

PATIENCE_SECONDS = 2.0  # how long a failing rank waits to see whether all fail


def launched_team(stack: contextlib.ExitStack) -> Team:
    """The ranks that mpiexec started, if it did, with the machine's cores shared among them."""
    if _launched_as() == (0, 1):
        if "PMIX_RANK" not in os.environ:
            return Team()
        try:  # PMIx gives no size. If there are other ranks, they will ask for what is missing.
            require("mpi4py.MPI", extra="mpi")
        except (ImportError, RuntimeError):
            return Team()
    team = MpiTeam(require("mpi4py.MPI", extra="mpi").COMM_WORLD)
    stack.enter_context(team.failing_together())
    set_num_threads(team.threads_each())
    return team


def _launched_as() -> tuple[int, int]:
    """This process's rank and the number of ranks, as far as a launcher has said."""

    def largest(*names: str) -> int:
        return max(int(v) if (v := os.environ.get(name, "")).isdecimal() else 0 for name in names)

    rank = largest("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
    return rank, max(1, largest("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))


class MpiTeam(Team):
    """The ranks of an mpi4py communicator."""

    def __init__(self, communicator: Any) -> None:
        self.mpi = require("mpi4py.MPI", extra="mpi")
        self.communicator = communicator
        self.rank, self.size = communicator.rank, communicator.size
        world, (rank, size) = self.mpi.COMM_WORLD, _launched_as()
        if world.size == 1 and (rank or size > 1):
            library = " ".join(self.mpi.Get_library_version().split("\n")[0].strip("\0").split())
            raise ValueError(
                f"mpiexec started several ranks, but mpi4py's library ({library}) sees only one: "
                "use the mpiexec of the same MPI"
            )

    def stepper(
        self, model: Network, optimizer: Optimizer, loss: Loss, precision: str | None
    ) -> Any:
        return SharedStepper(self, model, optimizer, loss, precision)

    def total(self, values: Array) -> Array:
        result = np.array(values)
        self.communicator.Allreduce(self.mpi.IN_PLACE, result)
        return result

    def gather(self, items: list[T]) -> list[T]:
        return [item for part in self.communicator.allgather(items) for item in part]

    def share_statistics(self, statistics: list[Parameter]) -> None:
        for parameter in statistics:
            parameter.assign(self.total(parameter.value.astype(np.float64)) / self.size)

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

    @contextlib.contextmanager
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
        """This rank's part of the cores that it may use."""
        usable = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))
        neighbours = self.communicator.Split_type(self.mpi.COMM_TYPE_SHARED).allgather({*usable(0)})
        rivals = sum(not cpus.isdisjoint(usable(0)) for cpus in neighbours)
        quotas = (quota // len(neighbours) for quota in cpu_quotas())
        return max(1, min(get_num_threads(), len(usable(0)) // rivals, *quotas))


class SharedStepper:
    """Takes this rank's share of a batch, and updates by the gradient of the whole batch."""

    def __init__(
        self, team: MpiTeam, model: Network, optimizer: Optimizer, loss: Loss, precision: str | None
    ) -> None:
        self.team = team
        self.correct = 0
        self._step = stepper_for(model, optimizer, loss, precision, self._exchange)
        self._least = model.min_batch(model.input_shape) * team.size
        self._sums = getattr(loss, "reduction", None) == "sum"
        self._loss = loss
        self._weight = 1.0
        self._packed = np.empty(0, np.float32)
        self._views: list[Array] = []

    def __call__(self, x: Inputs, y: Array) -> float:
        rank, size, count = self.team.rank, self.team.size, len(y)
        edges = [count * member // size for member in range(size + 1)]
        mine = slice(edges[rank], edges[rank + 1])
        shares = np.add.reduceat(masses(self._loss, y), edges[:-1]).tolist()
        if divided := count >= self._least and all(shares):  # or a mean would be 0 / 0
            self._weight = 1 if self._sums else shares[rank] / sum(shares)
        else:  # every rank takes the whole batch
            mine, self._weight = slice(None), 1 / size
        share = tuple(part[mine] for part in x) if isinstance(x, tuple) else x[mine]
        loss = self._step(share, y[mine])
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
