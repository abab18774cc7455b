"""An array that a layer keeps, stored the way the kernels read it."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cnn.core import runtime
from cnn.core.arrays import FLOAT32, Array, allocate, check_size
from cnn.core.filling import Fillable
from cnn.core.runtime import clock

ROW_MULTIPLE = 16  # the widest vector of any kernel set
CACHED_VALUES = 2**18


class Parameter(Fillable):
    """A bare weight of a `Module`: a float32 copy of `value`, which training updates.

    `storage` has padded rows. It holds a convolution's OIHW weights in HWIO order, and a 1-D
    convolution's as if they had a width of 1.
    """

    shape: tuple[int, ...]

    def __init__(self, value: ArrayLike, requires_grad: bool = True) -> None:
        array = np.asarray(value)
        if array.dtype.kind not in "fiub":
            raise TypeError(f"a Parameter holds numbers, not {array.dtype}")
        self._describe(array.shape, FLOAT32, learned=True, stored=True)
        self._frozen = not requires_grad
        self.value[...] = array

    @classmethod
    def later(
        cls,
        shape: tuple[int, ...],
        make: Callable[[], ArrayLike] | None = None,
        dtype: DTypeLike = FLOAT32,
        *,
        learned: bool = True,
        stored: bool = True,
    ) -> Self:
        """One that takes no memory until it is first read, and then holds `make()` or zeros."""
        parameter = cls.__new__(cls)
        parameter._describe(check_size(shape), np.dtype(dtype), learned=learned, stored=stored)
        parameter._make = make
        return parameter

    @classmethod
    def buffer(cls, value: ArrayLike) -> Self:
        """One that no optimiser updates."""
        array = np.asarray(value)
        dtype = np.int64 if array.dtype.kind in "iu" else FLOAT32
        parameter = cls.later(array.shape, None, dtype, learned=False)
        parameter.value[...] = array
        return parameter

    def _describe(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], *, learned: bool, stored: bool
    ) -> None:
        self.shape, self.dtype, self.size, self.ndim = shape, dtype, math.prod(shape), len(shape)
        self.learned = learned
        self.stored = stored  # in `state_dict`; dropout's streams are not
        self.version = 0
        self.last_gradient: Array | None = None  # what the last `backward` handed to the user
        self._frozen = False
        self._make: Callable[[], ArrayLike] | None = None
        self._storage: Array | None = None
        self._gradient: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        values = None if self._storage is None else np.array(self.value)
        return vars(self) | {"_storage": values, "_gradient": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _storage=None)
        if state["_storage"] is not None:
            self.value[...] = state["_storage"]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """A read-only copy, since a plan could not see a change in place."""
        array = np.array(self.value, dtype, order="C")
        array.flags.writeable = bool(copy)
        return array

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}{', frozen' * self.frozen})"

    @property
    def frozen(self) -> bool:
        """A frozen weight does not learn. Frozen running statistics are used in training too."""
        return self._frozen

    @frozen.setter
    def frozen(self, value: bool) -> None:
        if self._frozen != bool(value):
            self._frozen = bool(value)
            clock.structure += 1

    @property
    def trainable(self) -> bool:
        return self.learned and not self._frozen

    @property
    def storage(self) -> Array:
        if self._storage is None:
            with runtime.lock:
                if self._storage is None:
                    storage = self.zeros()
                    if self._make is not None:
                        self.view(storage)[...] = self._make()
                    self._storage, self._make = storage, None
        return self._storage

    def zeros(self) -> Array:
        """A new array that is laid out like `storage`."""
        shape = self.shape or (1,)
        if self.ndim in (3, 4):
            outputs, inputs, height, width = (*shape, 1)[:4]
            shape = height, width, inputs, outputs
        return allocate((*shape[:-1], -(-shape[-1] // ROW_MULTIPLE) * ROW_MULTIPLE), self.dtype)

    def view(self, storage: Array) -> Array:
        """Something laid out like `storage`, in the public shape."""
        if self.ndim in (3, 4):
            kernels = storage[..., : self.shape[0]].transpose(3, 2, 0, 1)
            return kernels if self.ndim == 4 else kernels[..., 0]
        return storage[..., : self.shape[-1]] if self.ndim else storage[0, ...]

    @property
    def value(self) -> Array:
        return self.view(self.storage)

    @property
    def gradient(self) -> Array:
        if self._gradient is None:  # cached_property's lock would not survive a fork
            self._gradient = self.zeros()
        return self._gradient

    def assign(self, value: ArrayLike) -> None:
        self._make = None
        if self.ndim > 2 and self.size > CACHED_VALUES:  # a line at a time transposes faster
            given = np.broadcast_to(np.asarray(value), self.shape)
            for start in range(0, len(given), ROW_MULTIPLE):
                self.value[start : start + ROW_MULTIPLE] = given[start : start + ROW_MULTIPLE]
        else:
            self.value[...] = value
        mark_changed([self])

    def widen(self) -> None:
        """Turns float32 into float64, for a gradient check on a copy."""
        if self.dtype == FLOAT32:
            values = self.value
            self.dtype, self._storage = np.dtype(np.float64), None
            self.value[...] = values


class Reading(Fillable, np.ndarray[Any, Any]):
    """What `layer.weight` gives: a read-only copy, whose `Fillable` methods reach its `source`."""

    source: Parameter | None = None  # a part or a copy of it has none

    @classmethod
    def of(cls, parameter: Parameter) -> Self:
        reading = np.array(parameter.value, order="C").view(cls)
        reading.source, reading.flags.writeable = parameter, False
        return reading

    def assign(self, value: ArrayLike) -> None:
        if self.source is None:
            self[...] = value
        else:
            self.source.assign(value)
            np.asarray(self.base)[...] = self.source.value

    @property
    def frozen(self) -> bool:
        return not (self.source and self.source.trainable)

    @frozen.setter
    def frozen(self, value: bool) -> None:
        if self.source is None:
            raise AttributeError("only a whole weight can be frozen")
        self.source.frozen = value

    def __array_wrap__(self, array: Any, *_: Any, **__: Any) -> Any:
        return np.asarray(array)[()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def mark_changed(parameters: Iterable[Parameter]) -> None:
    """Tells every plan with a packed copy of these to make it anew."""
    for parameter in parameters:
        parameter.version += 1
    clock.weights += 1
