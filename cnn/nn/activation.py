"""Activation functions."""

import math
from typing import Any

from cnn.core.arguments import choice, flag, number, whole_number
from cnn.core.parameter import Parameter
from cnn.nn.compiled import BuiltIn, Weighted
from cnn.nn.functions import activation as F


class Identity(BuiltIn):
    """x. Like PyTorch's, it takes any arguments, so that it can stand in for another class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


class Activation(BuiltIn):
    """One that calls `_function` with its arguments."""

    _function: Any

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = flag("inplace", inplace)

    def forward(self, x: Any) -> Any:
        return type(self)._function(x, **self._built_in_config(), inplace=self.inplace)


class ReLU(Activation):
    """max(x, 0)"""

    _function = F.relu


class ReLU6(Activation):
    """min(max(x, 0), 6)"""

    _function = F.relu6


class LeakyReLU(Activation):
    """x where it is positive, else negative_slope * x"""

    _function = F.leaky_relu

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = number("negative_slope", negative_slope, -math.inf)


class ELU(Activation):
    """x where it is positive, else alpha * (exp(x) - 1)"""

    _function = F.elu

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = number("alpha", alpha, -math.inf)


class Hardtanh(Activation):
    """x, held between min_val and max_val"""

    _function = F.hardtanh

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val = number("min_val", min_val, -math.inf)
        self.max_val = number("max_val", max_val, self.min_val)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))"""

    _function = F.sigmoid


class Tanh(Activation):
    """tanh(x)"""

    _function = F.tanh


class SiLU(Activation):
    """x * sigmoid(x)"""

    _function = F.silu


class Mish(Activation):
    """x * tanh(softplus(x))"""

    _function = F.mish


class Hardsigmoid(Activation):
    """relu6(x + 3) / 6"""

    _function = F.hardsigmoid


class Hardswish(Activation):
    """x * hardsigmoid(x)"""

    _function = F.hardswish


class Softplus(BuiltIn):
    """log(1 + exp(beta * x)) / beta"""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = number("beta", beta, 1e-30), number("threshold", threshold, 20)

    def forward(self, x: Any) -> Any:
        return F.softplus(x, self.beta)


class GELU(BuiltIn):
    """x times the normal distribution function of x, or its approximation by tanh."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = choice("approximate", approximate, "none", "tanh")

    def forward(self, x: Any) -> Any:
        return F.gelu(x, self.approximate)


class PReLU(Weighted):
    """LeakyReLU with a learned slope: one for all channels, or one for each."""

    _size_name = "num_parameters"

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = whole_number("num_parameters", num_parameters)
        self.init = number("init", init, -math.inf)
        self._start("weight")

    def _create(self, size: int) -> dict[str, Parameter]:
        return self._filled((size,), weight=self.init)

    def forward(self, x: Any) -> Any:
        shape = (1,) if self.num_parameters == 1 else x.node.shape or (1,)
        return F.prelu(x, **self._weights(shape))


class Softmax(BuiltIn):
    """exp(x) over its sum along `dim`, by default across features or channels."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = None if dim is None else whole_number("dim", dim, -32, 32)
        if dim == 0:
            raise ValueError(f"{type(self).__name__} along dim=0 would mix the samples of a batch")

    def forward(self, x: Any) -> Any:
        return F.softmax(x, self.dim)


class LogSoftmax(BuiltIn):
    """log(softmax(x)), which `NLLLoss` takes."""

    __init__ = Softmax.__init__
    dim: int | None

    def forward(self, x: Any) -> Any:
        return F.log_softmax(x, self.dim)
