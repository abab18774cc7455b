"""The fully connected layer."""

from collections.abc import Mapping
from typing import Any

from cnn.core.arguments import Shape, choice, flag, optional_size, whole_number
from cnn.core.parameter import Parameter
from cnn.nn.compiled import INITIALISATIONS, Weighted
from cnn.nn.functions import weighted


class Linear(Weighted):
    """y = x @ weight.T + bias, along the last axis."""

    _size_name = "in_features"

    def __init__(
        self, in_features: int | None, out_features: int, bias: bool = True, *, init: str = "he"
    ) -> None:
        self.in_features = optional_size("in_features", in_features)
        self.out_features = whole_number("out_features", out_features)
        self.init = choice("init", init, *INITIALISATIONS)
        self._start("weight", *["bias"] * flag("bias", bias))

    def _create(self, size: int) -> dict[str, Parameter]:
        return self._weight_and_bias((self.out_features, size), self.out_features, self.init)

    def _size_of(self, shapes: Mapping[str, Shape]) -> int:
        return (*shapes.get("weight", ()), 0, 0)[1]

    def _check_open_size(self, shape: Shape) -> None:
        if len(shape) > 1:
            raise ValueError(
                f"Linear is given samples of shape {shape}: put a Flatten before it or, to work "
                f"along the last axis alone, give in_features={shape[-1]}"
            )

    def forward(self, x: Any) -> Any:
        shape = x.node.shape or self._check_axes(x, "features")
        return weighted.linear(x, **self._weights(shape, -1, "features"))
