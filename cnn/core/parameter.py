"""An array that a layer keeps, stored the way the kernels read it."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnn.core.arrays import Array, allocate
from cnn.core.runtime import clock

ROW_MULTIPLE = 16  # the widest vector of any kernel set


class Parameter:
    """`storage` has padded rows, and puts a convolution's OIHW weights in HWIO order."""

    def __init__(
        self, value: Array, learned: bool = True, convolution: bool = False, stored: bool = True
    ) -> None:
        self.learned, self.convolution, self.stored = learned, convolution, stored
        self.shape: tuple[int, ...] = value.shape
        shape = value.transpose(2, 3, 1, 0).shape if convolution else value.shape or (1,)
        self.row_length = shape[-1]
        row = -(-shape[-1] // ROW_MULTIPLE) * ROW_MULTIPLE
        self.storage = allocate((*shape[:-1], row), value.dtype)
        self.value[...] = value
        self.version = 0
        self.last_gradient: Array | None = None  # what the last `backward` handed to the user

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (np.array(self.value), self.learned, self.convolution, self.stored)
        return Parameter, arguments, {"last_gradient": self.last_gradient}

    def view(self, storage: Array) -> Array:
        """Something laid out like `storage`, in the public shape."""
        rows = storage[..., : self.row_length]
        return rows.transpose(3, 2, 0, 1) if self.convolution else rows.reshape(self.shape)

    def zeros(self) -> Array:
        return allocate(self.storage.shape, self.storage.dtype)

    @property
    def value(self) -> Array:
        return self.view(self.storage)

    @cached_property
    def gradient(self) -> Array:
        return self.zeros()

    def assign(self, value: ArrayLike) -> None:
        self.value[...] = value
        mark_changed([self])


def mark_changed(parameters: list[Parameter]) -> None:
    """Tells every plan with a packed copy of these to make it anew."""
    for parameter in parameters:
        parameter.version += 1
    clock.weights += 1
