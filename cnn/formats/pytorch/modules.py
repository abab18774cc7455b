"""A tree of our layers beside a copy of a PyTorch module, whose calls go to their counterparts."""

import copy
import pickle
import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from cnn.core.arguments import Shape
from cnn.core.parameter import Parameter
from cnn.formats.pytorch.functions import take_count
from cnn.formats.pytorch.layers import matching_layer
from cnn.formats.pytorch.tensors import StandIn, apply, batches_in
from cnn.graph import trace
from cnn.graph.trace import TraceError
from cnn.models.module import Module, Traced
from cnn.models.recording import Recording, record
from cnn.nn.base import Layer
from cnn.nn.tracing import call_layer


class Mirror(Module):
    """It is traced once in each mode. Only its layers and the recordings are kept."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._name, self._copy = type(module).__name__, _copy_without_values(module)
        # A part that is in eval mode within a module that trains is meant to stay so.
        resting = {part for part in self._copy.modules() if self._copy.training > part.training}
        self._copy.train()  # a class may have its own, which leaves some parts out
        training = {part: part.training and part not in resting for part in self._copy.modules()}
        self._copy.eval()
        self._modes = {part: (part.training, mode) for part, mode in training.items()}
        self._counterparts: dict[Any, Layer] = {}
        self._fill(self, self._copy)
        keys = {key for key, parameter in self._named_parameters().items() if parameter.stored}
        if different := keys ^ module.state_dict().keys():
            raise ValueError(f"the module's state_dict treats {min(different)} in a way of its own")

    @property
    def _kind(self) -> str:
        return self._name

    def forward(self, *inputs: Any) -> Any:
        for part, modes in self._modes.items():
            part.training = modes[self.training]
        take_count()  # a refused module may have left one
        with torch.inference_mode(False), torch.enable_grad():
            result = self._copy(*map(StandIn, inputs))
        outputs = tuple(batches_in(result))
        return outputs[0] if len(outputs) == 1 else outputs

    def recorded(self, shapes: Sequence[Shape]) -> dict[str, Recording]:
        """A number that `forward` only remembers has settled by the second time."""
        for _ in range(2):
            before, recordings = self._numbers(), record(self, shapes)
            if not (changed := self._numbers() - before):
                for part in self._copy.modules():
                    _parameters_of(part)  # `forward` may have frozen some
                return recordings
        raise TraceError(f"forward is followed once, so it cannot count in {min(changed)[0]}")

    def _numbers(self) -> set[tuple[str, float]]:
        return {
            (f"{name}.{attribute}".lstrip("."), value)
            for name, part in self._copy.named_modules()
            for attribute, value in vars(part).items()
            if type(value) in (int, float)
        }

    def _counterpart(self, module: Any) -> Layer:
        if module not in self._counterparts:
            layer = matching_layer(module)
            if layer is not None and self._adopts_weights(layer, module):
                module.forward = self._caller(layer, module)
            else:
                self._fill(layer := Traced(type(module).__name__, {}, None), module)
            self._counterparts[module] = layer
        return self._counterparts[module]

    def _caller(self, layer: Layer, module: Any) -> Callable[..., Any]:
        """Calls `layer`, unless a `forward` has since changed the module's settings or mode."""
        own, settings = module.forward, {k: v for k, v in vars(module).items() if k != "training"}

        def call(*arguments: Any, **keywords: Any) -> Any:
            usual_mode = module.training == self._modes[module][trace.active().training]
            alike = all(vars(module).get(name) is value for name, value in settings.items())
            if alike and (usual_mode or not _has_modes(layer)):
                return apply(layer._kind, layer, *arguments, *keywords.values())
            return _follow(layer, own, *arguments, **keywords)

        return call

    def _adopts_weights(self, layer: Layer, module: Any) -> bool:
        """Whether `layer` has a place for each of the module's arrays, and the same two modes."""
        given, modes = _parameters_of(module), self._modes[module]
        wanted = {name: p.shape for name, p in layer._parameters.items() if p.stored}
        if module._modules or wanted != {name: p.shape for name, p in given.items()}:
            return False
        if "running_mean" in given and modes == (False, False):
            given["running_mean"].frozen = given["running_var"].frozen = True
        elif modes != (False, True) and _has_modes(layer):
            return False
        layer._parameters.update(given)
        return True

    def _fill(self, holder: Layer, module: Any) -> None:
        holder._parameters.update(_parameters_of(module))
        for name, child in module._modules.items():
            if child is not None:
                holder.add_module(name, self._counterpart(child))
        module.forward = partial(_follow, holder, module.forward)


def _copy_without_values(module: Any) -> Any:
    """Each tensor of the `state_dict` becomes a stand-in for a Parameter with its values."""
    for name, part in module.named_modules():
        place = f"layer {name}" if name else "the module"
        if isinstance(part, torch.jit.ScriptModule) or hasattr(part, "_orig_mod"):
            raise ValueError(f"{place} is compiled: convert the module that it was made from")
        if part._backward_hooks or part._backward_pre_hooks:
            raise ValueError(f"{place} has a backward hook, which cannot be followed")
        for attribute, value in vars(part).items():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                raise ValueError(f"{place} computes its {attribute}, as weight_norm does")
    stand_ins: dict[int, Any] = {}
    for key, tensor in module.state_dict(keep_vars=True).items():
        if not torch.is_tensor(tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{key} is not a tensor with values: if it is lazy, run the module")
        if tensor._backward_hooks or tensor.is_complex() or tensor.is_quantized:
            raise ValueError(f"{key} is complex or quantised, or has a hook on its gradient")
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
        learned = isinstance(tensor, torch.nn.Parameter)
        stand_in = StandIn(Parameter(values) if learned else Parameter.buffer(values))
        stand_ins[id(tensor)] = stand_in.requires_grad_(tensor.requires_grad)
    try:
        return copy.deepcopy(module, stand_ins)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"the module is followed on a copy, and has none: {error}") from error


def _parameters_of(module: Any) -> dict[str, Parameter]:
    """Its own, frozen as its tensors are now."""
    found = {}
    for name, tensor in (module._parameters | module._buffers).items():
        if isinstance(tensor, StandIn) and isinstance(parameter := tensor.source, Parameter):
            if parameter.learned:
                parameter.frozen = not tensor.requires_grad
            found[name] = parameter
    return found


def _has_modes(layer: Layer) -> bool:
    return bool({"running_mean", "_stream"} & layer._parameters.keys())


def _follow(holder: Layer, forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Runs a module's own `forward`, so that what it does is recorded under `holder`'s name."""
    results = []

    def run(*_: Any) -> Any:
        before = _random_states()
        try:
            results.append(forward(*arguments, **named))
        except ValueError:
            raise
        except Exception as error:
            # PyTorch's parser takes a traced size in first place for the whole shape.
            unpacked = re.match(r"(zeros|ones|expand|repeat|view)\(\) takes 1 pos", str(error))
            cause = f"give {unpacked[1]} its sizes as one tuple" if unpacked else repr(error)
            refusal = TraceError(f"{holder._kind} cannot be followed: {cause}")
            raise refusal.with_traceback(error.__traceback__) from None
        if _random_states() != before:
            raise TraceError(f"{holder._kind} draws random numbers, and not through dropout")
        if take_count() is not None:
            raise TraceError(f"{holder._kind} changes a buffer in place")
        return tuple(batches_in(results))

    inputs = tuple(batches_in((arguments, named)))
    call_layer(trace.active(), holder, run, inputs, {}, may_close=False)
    return results[0]


def _random_states() -> tuple[Any, ...]:
    """A draw from any of these would be recorded as a constant."""
    numpy = pickle.dumps(np.random.get_state())
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), numpy
