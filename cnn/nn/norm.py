"""Layers that shift and scale their input."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from cnn.core.arguments import flag, number, numbers, optional_size, sample_shape, whole_number
from cnn.core.parameter import Parameter
from cnn.nn.compiled import AXES, BuiltIn, Weighted
from cnn.nn.functions import weighted

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
AFFINE = ("weight", "bias")


class Norm(Weighted):
    _size_name = "num_features"

    def _create(self, size: int) -> dict[str, Parameter]:
        return self._filled((size,), weight=1, bias=0, running_mean=0, running_var=1)


class BatchNorm(Norm):
    """Normalises by the batch's statistics in training, and by their running means otherwise."""

    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        self.num_features = optional_size("num_features", num_features)
        self.eps = number("eps", eps)
        self.momentum = None if momentum is None else number("momentum", momentum, 0, 1)
        self.affine = flag("affine", affine)
        self.track_running_stats = flag("track_running_stats", track_running_stats)
        if not track_running_stats:
            raise ValueError(
                "track_running_stats=False is not supported: in inference, a sample's output "
                "would depend on the rest of its batch"
            )
        self._start(*AFFINE * self.affine, *STATISTICS)

    def _create(self, size: int) -> dict[str, Parameter]:
        count = Parameter.later((), None, np.int64, learned=False)
        return super()._create(size) | {"num_batches_tracked": count}

    def _normalise(self, x: Any, *axes: str) -> Any:
        weights = self._weights(self._check_axes(x, *axes), 0, axes[0])
        settings: dict[str, Any] = {"momentum": self.momentum, "eps": self.eps, **weights}
        return weighted.batch_norm(x, training=self.training, **settings)


class BatchNorm1d(BatchNorm):
    """Batch normalisation of (N, features) or (N, features, length)."""

    def forward(self, x: Any) -> Any:
        return self._normalise(x, *("features", "length")[: 1 + (x.ndim == 3)])


class BatchNorm2d(BatchNorm):
    """Batch normalisation of images."""

    def forward(self, x: Any) -> Any:
        return self._normalise(x, *AXES[2])


class GroupNorm(Norm):
    """Normalises each sample's channels in `num_groups` groups."""

    _size_name = "num_channels"

    def __init__(
        self, num_groups: int, num_channels: int | None, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self.num_groups = whole_number("num_groups", num_groups)
        self.num_channels = optional_size("num_channels", num_channels)
        self.eps, self.affine = number("eps", eps), flag("affine", affine)
        if (self.num_channels or 0) % self.num_groups:
            raise ValueError(f"num_channels ({num_channels}) must be a multiple of num_groups")
        self._start(*AFFINE * self.affine)

    def forward(self, x: Any) -> Any:
        weights = self._weights(x.node.shape or self._check_axes(x, "channels"))
        return weighted.group_norm(x, self.num_groups, eps=self.eps, **weights)


class InstanceNorm2d(Norm):
    """Normalises each channel of each sample on its own."""

    _axes: ClassVar[int] = 2

    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        self.num_features = optional_size("num_features", num_features)
        self.eps, self.affine = number("eps", eps), flag("affine", affine)
        self.momentum = None if momentum is None else number("momentum", momentum, 0, 1)
        self.track_running_stats = flag("track_running_stats", track_running_stats)
        if track_running_stats:
            raise ValueError("track_running_stats=True is not supported for instance norm")
        self._start(*AFFINE * self.affine)

    def forward(self, x: Any) -> Any:
        shape = self._check_axes(x, *AXES[self._axes])
        return weighted.group_norm(x, shape[0], eps=self.eps, **self._weights(shape))


class InstanceNorm1d(InstanceNorm2d):
    _axes = 1


class LayerNorm(Weighted):
    """Normalises along the last axes, whose sizes are `normalized_shape`."""

    _size_name = "_features"

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = sample_shape("normalized_shape", sizes)
        self.eps = number("eps", eps)
        self.elementwise_affine = flag("elementwise_affine", elementwise_affine)
        self._features = whole_number("normalized_shape", (0, *self.normalized_shape)[-1])
        self._start(*AFFINE[: 1 + flag("bias", bias)] * self.elementwise_affine)

    def _create(self, size: int) -> dict[str, Parameter]:
        return self._filled(self.normalized_shape, weight=1, bias=0)

    def forward(self, x: Any) -> Any:
        return weighted.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class Normalize(BuiltIn):
    """(x - mean) / std, with one number for each channel or one for all."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean, self.std = numbers("mean", mean), numbers("std", std, 0)
        if 0 in self.std:
            raise ValueError(f"std must be positive, not {std}")

    def forward(self, x: Any) -> Any:
        return x.emit("normalize", mean=self.mean, std=self.std)
