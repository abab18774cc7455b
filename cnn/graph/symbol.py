"""What stands for a batch while a `forward` is traced: its node, and what it refuses to do."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self, TypeVar, cast

from cnn.core.arguments import whole_number
from cnn.core.parameter import Parameter
from cnn.core.size import Size
from cnn.graph import trace
from cnn.graph.node import Node
from cnn.graph.shapes import POOLS
from cnn.graph.trace import TraceError

MIXES = "would mix the samples of a batch, and each must be computed on its own"

# These take axis 0 of a node for the channels, which it is only in a batch.
ON_BATCHES = (*POOLS, "conv", "conv_transpose", "batch_norm", "group_norm", "normalize", "dropout",
              "interpolate", "numpy")  # fmt: skip

Function = TypeVar("Function", bound=Callable[..., Any])


def numpy_names(function: Function) -> Function:
    """Lets `function` take `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch's do."""
    names = {"axis": "dim", "keepdims": "keepdim"}

    @functools.wraps(function)
    def renamed(*arguments: Any, **named: Any) -> Any:
        return function(*arguments, **{names.get(key, key): value for key, value in named.items()})

    return cast(Function, renamed)


def check_place(*places: Any) -> None:
    """Refuses any dtype or device but ours."""
    named = {str(place) for place in places if not isinstance(place, Symbol)}
    if others := named - {Symbol.dtype, Symbol.device}:
        raise TraceError(f"tensors are float32 on the CPU, and cannot become {min(others)}")


def _refusal(message: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TraceError(message)

    return refuse


class BatchSize:
    """`x.size(0)`. One trace serves batches of every size, so it has no value."""

    _refuse = _refusal(
        f"the batch size can only be the first size of a reshape: anything else {MIXES}"
    )
    __index__ = __int__ = __float__ = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = _refuse
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return other is self or (other is not None and self._refuse())

    def __repr__(self) -> str:
        return "N"


BATCH = BatchSize()


@dataclass
class Memory:
    """What PyTorch would let a tensor share with its views. `version` counts writes in place."""

    version: int = 0
    is_weight: bool = False


class Symbol:
    """Unless `batched`, it comes from weights alone: `node.shape` is then its whole shape."""

    def __init__(self, node: Node, batched: bool = True, memory: Memory | None = None) -> None:
        self._node, self.batched, self._trace = node, batched, trace.active()
        self._memory = memory or Memory(is_weight=node.op == "weight")
        self._version = self._memory.version
        self._twins = [self]  # the objects that PyTorch would have as one

    @property
    def node(self) -> Node:
        if self._trace is not trace.current.get():
            raise TraceError("this tensor was kept from an earlier call of forward")
        if self._version != self._memory.version:
            raise TraceError(
                "this tensor shares its memory with one that was since changed in place: "
                "write y = y + z for y += z, and leave out inplace=True"
            )
        return self._node

    def emit(self, op: str, *others: "Symbol", **arguments: Any) -> Self:
        """The result of the operator `op` on this tensor and `others`."""
        return self.emit_with({}, op, *others, **arguments)

    def emit_with(
        self, weights: dict[str, Parameter], op: str, /, *others: "Symbol", **arguments: Any
    ) -> Self:
        if op in ON_BATCHES and not self.batched:
            raise TraceError(
                f"{op} works on batches, not on weights: make one with expand(x.size(0), ...)"
            )
        inputs: list[Symbol] = [self, *others]
        node = trace.active().emit(op, [x.node for x in inputs], weights, arguments)
        return type(self)(node, any(x.batched for x in inputs))

    def _view(self, op: str, **arguments: Any) -> Self:
        return type(self)(self.emit(op, **arguments).node, self.batched, self._memory)

    def overwrite(self, result: Self) -> Self:
        """Takes the value of `result`, as an in-place operation does."""
        if self._memory.is_weight:
            raise TraceError("forward cannot change a weight in place")
        if (result.batched, result.node.shape) != (self.batched, self.node.shape):
            raise ValueError(f"a result of shape {result.shape} cannot overwrite {self.shape}")
        node = result.node
        self._memory.version += 1
        for twin in self._twins:
            twin._node, twin._version = node, self._memory.version
        return self

    def renamed(self, node: Node, *, twin: bool) -> Self:
        """This tensor as `node`, of equal values. A `twin` leaves this object as it is."""
        if not twin:
            self._node = node
            return self
        other = type(self)(node, self.batched, self._memory)
        other._twins = self._twins
        self._twins.append(other)
        return other

    # Sizes

    @property
    def shape(self) -> tuple[Any, ...]:
        node = self.node
        if node.op == "weight":
            return node.shape
        return (BATCH,) * self.batched + tuple(
            Size("size", (node, axis)) for axis in range(len(node.shape))
        )

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def ndim(self) -> int:
        return len(self.node.shape) + self.batched

    def dim(self) -> int:
        return self.ndim

    def axis(self, dim: Any, what: str, extra: int = 0) -> int:
        """The axis of the node that PyTorch calls `dim`, among `extra` more than there are."""
        count = self.ndim + extra
        if (axis := whole_number("dim", dim, -count, count - 1) % count - self.batched) < 0:
            raise TraceError(f"{what} along dim={dim} {MIXES}")
        return axis

    def __repr__(self) -> str:
        return f"Tensor({', '.join(map(str, ('N',) * self.batched + self._node.shape))})"

    # What changes nothing

    dtype, device = "float32", "cpu"

    def to(self, *places: Any, **named: Any) -> Self:
        check_place(*places, *named.values())
        return self

    def float(self) -> Self:
        return self

    cpu = float

    def type_as(self, other: Any) -> Self:
        return self

    def contiguous(self, memory_format: Any = None) -> Self:
        return type(self)(self.node, self.batched, self._memory)

    def clone(self) -> Self:
        return type(self)(self.node, self.batched)

    def detach(self) -> Self:
        return self._view("detach")

    data = property(detach)

    # What a graph cannot follow

    _no_values = _refusal(
        "forward is traced once, without values, so it cannot read, compare or branch on a "
        "tensor's values: use clamp, maximum or relu, or a cnn.Layer written in NumPy"
    )
    __bool__ = __float__ = __int__ = __index__ = item = tolist = _no_values
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = any = all = argmax = argmin = _no_values
    __hash__ = object.__hash__
    _no_numpy = _refusal(
        "NumPy cannot work on a traced tensor: use cnn's function of that name, or put the "
        "NumPy code in a cnn.Layer"
    )
    __array__ = __array_function__ = numpy = _no_numpy
    __torch_function__: Any = classmethod(
        _refusal("PyTorch cannot take cnn's tensors: write cnn for torch and nn, or use from_torch")
    )
    __len__ = _refusal("a traced batch has no length: write x.size(0)")
    __setitem__ = _refusal("a part of a tensor cannot be assigned to: join the parts with cnn.cat")
    __matmul__ = __rmatmul__ = _refusal("@ is not supported: use cnn.Linear or F.linear")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a traced tensor has no {name!r}: docs/modules.md lists what it has")
