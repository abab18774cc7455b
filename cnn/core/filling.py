"""PyTorch's ways to set a weight or to stop it learning, as a ported constructor writes them."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from cnn.core.draws import generator


class Fillable:
    if TYPE_CHECKING:
        shape: Any
        frozen: bool

    def assign(self, value: ArrayLike) -> None:
        raise NotImplementedError

    @property
    def data(self) -> Any:
        return self

    @data.setter
    def data(self, value: ArrayLike) -> None:
        if np.shape(value) != self.shape:
            raise ValueError(f"data must have shape {self.shape}, not {np.shape(value)}")
        self.assign(value)

    @property
    def requires_grad(self) -> bool:
        return not self.frozen

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.frozen = not value

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.frozen = not requires_grad
        return self

    def copy_(self, value: ArrayLike) -> Self:
        self.assign(value)
        return self

    fill_ = copy_

    def zero_(self) -> Self:
        return self.fill_(0)

    def uniform_(self, a: float = 0.0, b: float = 1.0) -> Self:
        return self.copy_(generator().uniform(a, b, self.shape))

    def normal_(self, mean: float = 0.0, std: float = 1.0) -> Self:
        return self.copy_(mean + std * generator().standard_normal(self.shape, np.float32))
