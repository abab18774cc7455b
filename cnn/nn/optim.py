"""Optimisers, with PyTorch's arguments and arithmetic."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from cnn.core import runtime
from cnn.core.arguments import flag, number, numbers
from cnn.core.arrays import FLOAT32, Array
from cnn.core.parameter import Parameter, mark_changed
from cnn.nn.base import Layer
from cnn.nn.tree import check_match
from cnn.plan.builder import Plan
from cnn.plan.cache import PlanCache
from cnn.plan.schedule import Step
from cnn_ext.engine import MAX_PIECES


def _betas(name: str, value: object) -> tuple[float, ...]:
    if len(betas := numbers(name, value, 0)) != 2 or max(betas) >= 1:
        raise ValueError(f"{name} must be two numbers below 1, not {value!r}")
    return betas


class Optimizer:
    """`clip_norm` scales all gradients down together, so that their norm is at most that.

    Any argument may be changed between steps, as an attribute of the same name.
    """

    _kernel: ClassVar[str]
    _slot_names: ClassVar[tuple[str, ...]]  # what it remembers for each weight
    _checks: ClassVar[dict[str, Callable[[str, object], object]]] = {
        "lr": number,
        "weight_decay": number,
        "clip_norm": lambda name, value: None if value is None else number(name, value),
    }

    def __init__(self, lr: float, weight_decay: float, clip_norm: float | None) -> None:
        self.lr, self.weight_decay, self.clip_norm = lr, weight_decay, clip_norm
        self._slots: dict[Parameter, dict[str, Parameter]] = {}
        self._sessions: PlanCache[_Session] = PlanCache()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._checks:
            value = self._checks[name](name, value)
        elif not name.startswith("_"):
            raise AttributeError(
                f"{type(self).__name__} has no setting {name}: it has {', '.join(self._checks)}"
            )
        vars(self)[name] = value

    def config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.config().items())
        return f"{type(self).__name__}({arguments})"

    def step(self, model: Layer) -> None:
        """Updates `model` from `model.grads`."""
        trainable = model._trainable()
        gradients = {key: np.asarray(value) for key, value in model.grads.items()}
        if not gradients:
            raise RuntimeError(
                "there are no gradients to apply: call forward and backward first, "
                "on a model with weights that are not frozen"
            )
        check_match({k: p for k, p in trainable.items() if k in gradients}, gradients)
        parameters = [trainable[key] for key in gradients]
        for parameter, gradient in zip(parameters, gradients.values(), strict=True):
            parameter.view(parameter.gradient)[...] = gradient
        key = (*parameters, self.clip_norm is None)
        session = self._sessions.get(key, lambda: _Session(self, parameters))
        session.settings[:] = self._settings()
        try:
            session.program.run(1)
        finally:
            mark_changed(parameters)

    def state_dict(self, model: Layer) -> dict[str, Array]:
        """Copies of what is remembered for `model`, under keys such as "0.weight.step"."""
        return {key: np.array(slot.value, order="C") for key, slot in self._named(model).items()}

    def load_state_dict(self, model: Layer, arrays: Mapping[str, ArrayLike]) -> None:
        given, slots = {key: np.asarray(a) for key, a in arrays.items()}, self._named(model)
        check_match(slots, given)
        for key, slot in slots.items():
            slot.value[...] = given[key]

    def _named(self, model: Layer) -> dict[str, Parameter]:
        for layer in model.modules():
            layer._check_sized()
        return {
            f"{key}.{name}": slot
            for key, parameter in model._trainable().items()
            for name, slot in self._slots_of(parameter).items()
        }

    def _slots_of(self, parameter: Parameter) -> dict[str, Parameter]:
        if parameter not in self._slots:
            self._slots[parameter] = {"step": Parameter.buffer(0)} | {
                name: Parameter.later(parameter.shape) for name in self._slot_names
            }
        return self._slots[parameter]

    def _settings(self) -> tuple[float, ...]:
        """In the order that optim.pyx lists them."""
        return self.lr, self.weight_decay, *self._own_settings(), self.clip_norm or 0, 1

    def _own_settings(self) -> tuple[float, float, float, float]:
        raise NotImplementedError

    def _lower(
        self, plan: Plan, parameters: list[Parameter], updaters: Mapping[Parameter, Any]
    ) -> tuple[list[Step], Array]:
        """The steps of one update, and the array from which they read `_settings()`."""
        kernels, settings = plan.kernels, np.zeros(plan.kernels.SETTING_COUNT)
        gradients = [parameter.gradient.reshape(-1) for parameter in parameters]
        plan.name = type(self).__name__
        before, updates = [], []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            steps, *slots = (s.storage.reshape(-1) for s in self._slots_of(parameter).values())
            weights = parameter.storage.reshape(-1)
            update = getattr(kernels, self._kernel)(settings, steps, weights, gradient, *slots)
            before.append(plan.named(kernels.CountStep(steps), ""))
            plan.named(update, "")
            if updater := updaters.get(parameter):
                updater.then(update)
            updates.append(updater or update)
        clipping = []
        if self.clip_norm is not None:
            shares = [min(1 + gradient.size // 4096, MAX_PIECES) for gradient in gradients]
            squares, edges = np.zeros(sum(shares)), itertools.accumulate(shares)
            for gradient, totals in zip(gradients, np.split(squares, list(edges)), strict=False):
                before.append(plan.named(kernels.SumSquares(gradient, totals), "clip"))
            clipping.append(plan.named(kernels.ClipScale(squares, settings), "clip"))
        return [Step(before), Step(clipping), Step(updates)], settings


class _Session:
    """An update on its own."""

    def __init__(self, optimizer: Optimizer, parameters: list[Parameter]) -> None:
        plan = Plan(runtime.kernels_for(), FLOAT32, 1, training=True)
        steps, self.settings = optimizer._lower(plan, parameters, {})
        (self.program,) = plan.compile(steps)
        self.bytes = plan.bytes


class SGD(Optimizer):
    """Stochastic gradient descent. `weight_decay` is an L2 penalty."""

    _kernel, _slot_names = "SgdUpdate", ("momentum_buffer",)
    _checks = Optimizer._checks | {
        "momentum": number,
        "dampening": lambda name, value: number(name, value, 0, 1),
        "nesterov": flag,
    }

    def __init__(
        self,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, clip_norm)
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")

    def _own_settings(self) -> tuple[float, float, float, float]:
        return self.momentum, self.dampening, 0, self.nesterov


class Adam(Optimizer):
    """Adam. `weight_decay` is an L2 penalty."""

    _kernel, _slot_names = "AdamUpdate", ("exp_avg", "exp_avg_sq")
    _checks = Optimizer._checks | {"betas": _betas, "eps": number}
    _decoupled: ClassVar[bool] = False

    def __init__(
        self,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, clip_norm)
        self.betas, self.eps = betas, eps

    def _own_settings(self) -> tuple[float, float, float, float]:
        return self.betas[0], self.betas[1], self.eps, self._decoupled


class AdamW(Adam):
    """Adam, with weight decay that shrinks the weights directly."""

    _decoupled = True

    def __init__(
        self,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, clip_norm=clip_norm)
