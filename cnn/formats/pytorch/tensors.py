"""The `torch.Tensor` that a module's own code is given. It hands each call to a traced tensor."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from cnn.core.parameter import Parameter
from cnn.core.size import Size
from cnn.formats.pytorch.functions import FUNCTIONS, METHODS
from cnn.graph.symbol import BatchSize
from cnn.graph.tensor import Tensor
from cnn.graph.trace import TraceError, active

# Questions that the empty tensor underneath answers rightly.
DESCRIPTIONS = (
    "device", "dtype", "is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "is_meta",
    "is_nested", "is_sparse", "layout", "requires_grad", "requires_grad_",
)  # fmt: skip
OURS_ALREADY = ("None", "torch.float32", "cpu")


class StandIn(torch.Tensor):
    """It has no values. `source` is a traced tensor or a Parameter."""

    source: Tensor | Parameter

    def __new__(cls, source: Tensor | Parameter) -> Any:
        stand_in = torch.Tensor._make_wrapper_subclass(cls, (), dtype=torch.float32)
        stand_in.source = source
        return stand_in

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        is_property = function.__name__ in ("__get__", "__set__")
        name = getattr(function.__self__, "__name__", "") if is_property else function.__name__
        if name in DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords or {})
        if function not in FUNCTIONS:
            raise TraceError(f"{torch.overrides.resolve_name(function) or name} is not supported")
        if name.startswith(("avg_pool", "conv", "reshape")):
            _forget_parsing([*arguments, *(keywords or {}).values()])
        return apply(name, FUNCTIONS[function], *arguments, **keywords or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:
        raise TraceError(f"{function} is called from compiled code, which cannot be followed")

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.source.shape

    @property
    def ndim(self) -> int:
        return self.source.ndim

    @property
    def data(self) -> Any:
        return self.detach()

    def __repr__(self) -> str:
        return repr(self.source)


def _method(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: apply(name, function, *arguments, **keywords)


# These go past PyTorch's parser of arguments, which would take a traced size's bare value.
for _name, _function in METHODS.items():
    setattr(StandIn, _name, _method(_name, _function))


def _forget_parsing(arguments: list[Any]) -> None:
    """The parser reads the first number of each list only to check its type. That is no guard."""
    guards = active().guards
    for argument in reversed(arguments):
        first = argument[0] if isinstance(argument, list | tuple) and argument else argument
        if guards and guards[-1] is first:
            guards.pop()


def _with_fixed_sizes(function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
    """For calls such as `torch.arange(width)`, whose result is a constant of that size."""

    def fixed(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(fixed, value))
        return value.fixed() if isinstance(value, Size) else value

    if StandIn in types or BatchSize in types:
        return NotImplemented
    return function(*fixed(arguments), **{k: fixed(v) for k, v in (keywords or {}).items()})


# With this method, PyTorch's functions accept a traced size wherever they take a number.
Size.__torch_function__ = staticmethod(_with_fixed_sizes)  # type: ignore[attr-defined]
BatchSize.__torch_function__ = StandIn.__torch_function__  # type: ignore[attr-defined]


def apply(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a function of ours with PyTorch's arguments, and gives the result in PyTorch's form."""
    named = {
        key: ours(value)
        for key, value in keywords.items()
        if key not in ("_stacklevel", "memory_format", "non_blocking")
        and not (key in ("dtype", "device", "out") and str(value) in OURS_ALREADY)
    }
    given = ours(arguments)
    before = given[0].node if given and isinstance(given[0], Tensor) else None
    try:
        result = function(*given, **named)
    except TypeError as error:
        raise TraceError(f"{name} is not supported with these arguments ({error})") from None
    if not torch.is_grad_enabled():
        _refuse_own_backward()
        # PyTorch would pass the gradient through such a change as if it had not been made.
        if before and before.op != "detach" and result is given[0] and result.node is not before:
            raise TraceError(f"{name} changes a tensor in place under no_grad")
    return theirs(result)


def _refuse_own_backward() -> None:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is torch.autograd.Function.apply.__code__:
            name = frame.f_locals["cls"].__name__
            raise TraceError(f"{name} has a backward of its own, which cannot be followed")


def ours(value: Any) -> Any:
    if isinstance(value, StandIn):
        return Tensor.of(value.source)
    if isinstance(value, torch.Tensor):
        if value.requires_grad:
            raise TraceError("a tensor that needs a gradient is not a parameter of the module")
        # Never an int, which `max` would take for an axis.
        return value.float().numpy(force=True) if value.ndim else float(value)
    if isinstance(value, list | tuple):
        return tuple(map(ours, value))
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    return value


def theirs(value: Any) -> Any:
    if isinstance(value, Tensor):
        return StandIn(value if torch.is_grad_enabled() else value.detach())
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(theirs, value))
    return map(theirs, value) if isinstance(value, Iterator) else value


def batches_in(value: Any) -> Iterator[Tensor]:
    """The traced tensors within any nest of lists, tuples and dictionaries, in order."""
    if isinstance(value, StandIn) and isinstance(value.source, Tensor):
        yield value.source
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from batches_in(item)
