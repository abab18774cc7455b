"""Activation functions."""

import math

from cnn.core.arguments import Shape, choice, flag, number, whole_number
from cnn.nn.compiled import Compiled
from cnn.plan.builder import Plan, Value


class Activation(Compiled):
    _is_pointwise = True
    _kind = ""  # a constant of activation.pyx
    _slope = 0.0
    _keeps_output = False  # its derivative is found from y, not x

    def __init__(self, inplace: bool = False) -> None:
        flag("inplace", inplace)

    def _lower(self, plan: Plan, x: Value) -> Value:
        kind, slope = getattr(plan.kernels, self._kind), self._slope
        y = plan.pointwise(kind, x, x, "", slope=slope)
        kept = y if self._keeps_output else x

        def add_backward(dy: Value) -> None:
            plan.send(x, plan.pointwise(kind, kept, dy, "dx", backward=True, slope=slope))

        plan.on_backward(y, add_backward)
        return y


class ReLU(Activation):
    """max(x, 0)"""

    _kind, _keeps_output = "RELU", True


class ReLU6(Activation):
    """min(max(x, 0), 6)"""

    _kind = "RELU6"


class LeakyReLU(Activation):
    """x where it is positive, else negative_slope * x"""

    _kind = "LEAKY_RELU"

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = self._slope = number("negative_slope", negative_slope, -math.inf)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))"""

    _kind, _keeps_output = "SIGMOID", True


class Tanh(Activation):
    """tanh(x)"""

    _kind, _keeps_output = "TANH", True


class SiLU(Activation):
    """x * sigmoid(x)"""

    _kind = "SILU"


class GELU(Activation):
    """x times the normal distribution function of x, or its approximation by tanh."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = choice("approximate", approximate, "none", "tanh")
        self._kind = "GELU" if approximate == "none" else "GELU_TANH"


class Softmax(Compiled):
    """exp(x) over its sum across features or channels (axis 1)."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = None if dim is None else whole_number("dim", dim, -3, 1)
        if dim == 0:
            raise ValueError("Softmax works along dim=1; dim=0 would mix the samples of a batch")

    def output_shape(self, shape: Shape) -> Shape:
        # PyTorch reads None as axis 0 of a three-axis array.
        dim = (0 if len(shape) in (0, 2) else 1) if self.dim is None else self.dim
        if not shape or dim not in (1, -len(shape)):
            raise ValueError(
                f"Softmax works along dim=1 only, which dim={self.dim} is not for a batch with "
                f"{len(shape) + 1} axes"
            )
        return tuple(shape)

    def _lower(self, plan: Plan, x: Value) -> Value:
        y = plan.value(x.shape, x.needs_gradient)
        plan.add(plan.kernels.SoftmaxForward(x, y))

        def add_backward(dy: Value) -> None:
            dx = plan.value(x.shape)
            plan.add(plan.kernels.SoftmaxBackward(y, dy, dx), "dx")
            plan.send(x, dx)

        plan.on_backward(y, add_backward)
        return y
