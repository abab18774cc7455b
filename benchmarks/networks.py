"""The networks. A small one is described here once, and each library builds its own form of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Array = NDArray[Any]


@dataclass(frozen=True)
class Layer:
    """`kind` and `options` are a class and its arguments, in `torch.nn` and `cnn` alike."""

    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Shape] = field(default_factory=dict)
    flops: int = 0  # of direct convolution or matrix product, forward, for one sample
    branches: dict[str, list["Layer"]] = field(default_factory=dict)  # a Residual's


def walk(layers: list[Layer], prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Every layer, nested ones too, with the prefix of its `state_dict` keys."""
    for index, layer in enumerate(layers):
        yield f"{prefix}{index}.", layer
        for name, branch in layer.branches.items():
            yield from walk(branch, f"{prefix}{index}.{name}.")


class Network:
    """A chain of layers, built by chained calls. `shape` is one sample's after the last layer."""

    def __init__(self, *input_shape: int) -> None:
        self.input_shape: Shape = input_shape
        self.shape: Shape = input_shape
        self.layers: list[Layer] = []
        self.values = math.prod(input_shape)  # in one sample's input and its layers' outputs

    def add(self, layer: Layer) -> Self:
        self.values += math.prod(self.shape)
        self.layers.append(layer)
        return self

    def conv(
        self,
        channels: int,
        kernel: int = 3,
        *,
        stride: int = 1,
        padding: int = 0,
        groups: int = 1,
        bias: bool = True,
        transposed: bool = False,
        **more: Any,
    ) -> Self:
        inputs, *sides = self.shape
        window = (kernel,) * len(sides)
        if transposed:
            weight = (inputs, channels // groups, *window)
            self.shape = (channels, *((n - 1) * stride + kernel - 2 * padding for n in sides))
        else:
            weight = (channels, inputs // groups, *window)
            self._slide(channels, kernel, stride, padding)
        options = {"in_channels": inputs, "out_channels": channels, "kernel_size": kernel}
        options |= {"stride": stride, "padding": padding, "groups": groups, "bias": bias, **more}
        weights = {"weight": weight, "bias": (channels,)} if bias else {"weight": weight}
        flops = 2 * math.prod(weight) * math.prod(sides if transposed else self.shape[1:])
        kind = f"Conv{'Transpose' * transposed}{len(sides)}d"
        return self.add(Layer(kind, options, dict(weights), flops))

    def linear(self, features: int) -> Self:
        if len(self.shape) > 1:
            self.add(Layer("Flatten"))
        inputs, self.shape = math.prod(self.shape), (features,)
        options = {"in_features": inputs, "out_features": features}
        weights = {"weight": (features, inputs), "bias": (features,)}
        return self.add(Layer("Linear", options, dict(weights), 2 * features * inputs))

    def norm(self) -> Self:
        weights = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), self.shape[:1])
        weights["num_batches_tracked"] = ()
        kind = f"BatchNorm{len(self.shape) - 1}d"
        return self.add(Layer(kind, {"num_features": self.shape[0]}, weights))

    def relu(self) -> Self:
        return self.add(Layer("ReLU"))

    def pool(self, kernel: int = 2, stride: int = 2, kind: str = "MaxPool2d") -> Self:
        self._slide(self.shape[0], kernel, stride, 0)
        return self.add(Layer(kind, {"kernel_size": kernel, "stride": stride}))

    def mean(self) -> Self:
        self.shape = (self.shape[0], 1, 1)
        return self.add(Layer("AdaptiveAvgPool2d", {"output_size": 1}))

    def conv_norm(
        self, channels: int, kernel: int = 3, *, stride: int = 1, groups: int = 1
    ) -> Self:
        self.conv(channels, kernel, stride=stride, padding=kernel // 2, groups=groups, bias=False)
        return self.norm()

    def basic_block(self, channels: int, stride: int = 1) -> Self:
        body = Network(*self.shape).conv_norm(channels, stride=stride).relu().conv_norm(channels)
        branches = {"body": body.layers}
        if body.shape != self.shape:
            branches["shortcut"] = Network(*self.shape).conv_norm(channels, 1, stride=stride).layers
        self.shape = body.shape
        return self.add(Layer("Residual", branches=branches)).relu()

    def separable(self, channels: int, stride: int = 1) -> Self:
        self.conv_norm(self.shape[0], stride=stride, groups=self.shape[0]).relu()
        return self.conv_norm(channels, 1).relu()

    def _slide(self, channels: int, kernel: int, stride: int, padding: int) -> None:
        self.shape = (channels, *((n + 2 * padding - kernel) // stride + 1 for n in self.shape[1:]))

    def flops(self, kind: str | None = None) -> int:
        """Forward FLOPs for one sample, of all layers or of those of one kind."""
        return sum(layer.flops for _, layer in walk(self.layers) if kind in (None, layer.kind))

    def step_flops(self) -> int:
        """Forward, weight gradient and input gradient; the first layer needs no input gradient."""
        return 3 * self.flops() - next(layer.flops for _, layer in walk(self.layers) if layer.flops)

    def state_dict(self) -> dict[str, Array]:
        """The same weights on every call, none so plain that dropping it would go unnoticed."""
        rng = np.random.default_rng(0)
        state: dict[str, Array] = {}
        for prefix, layer in walk(self.layers):
            for name, shape in layer.weights.items():
                if name == "num_batches_tracked":
                    state[prefix + name] = np.zeros(shape, np.int64)
                    continue
                values = rng.standard_normal(shape, np.float32)
                values *= math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
                if len(shape) == 1 and name in ("weight", "running_var"):
                    values += 1
                state[prefix + name] = values
        return state


def _vgg() -> Network:
    network = Network(3, 32, 32)
    for channels in (32, 64, 128):
        network.conv_norm(channels).relu().conv_norm(channels).relu().pool()
    return network.linear(10)


# fmt: off
NETWORKS = {
    "minimal": Network(1, 28, 28).conv(8).relu().pool().linear(10),
    "classic": Network(1, 28, 28).conv(8, padding=1).relu().pool()
        .conv(16, padding=1).relu().pool().linear(10),
    "lenet5": Network(1, 28, 28).conv(6, 5, padding=2).relu().pool().conv(16, 5).relu().pool()
        .linear(120).relu().linear(84).relu().linear(10),
    "mlp": Network(1, 28, 28).linear(256).relu().linear(128).relu().linear(10),
    "wide": Network(1, 28, 28).conv(32).relu().conv(64).relu().pool().linear(128).relu().linear(10),
    "vgg": _vgg(),
    "resnet8": Network(3, 32, 32).conv_norm(16).relu()
        .basic_block(16).basic_block(32, stride=2).basic_block(64, stride=2).mean().linear(10),
    "mobile": Network(3, 32, 32).conv_norm(32).relu()
        .separable(64, stride=2).separable(128, stride=2).separable(128).mean().linear(10),
}
# fmt: on


@dataclass(frozen=True)
class Imported:
    """A module of `torch_networks`, which reaches cnn by `from_torch` and the runtimes as ONNX."""

    name: str
    input_shape: Shape
    shape: Shape  # of one output
    regression: bool = False


def well_known(side: int) -> dict[str, Imported]:
    """The large networks, for pictures of `side` pixels each way."""
    photo = (3, side, side)
    classifiers = (
        *LARGE, "resnext50_32x4d", "vgg11", "mobilenet_v3_small", "mobilenet_v3_large",
        "regnety_004", "densenet121", "squeezenet1_1", "googlenet", "shufflenet_v2_x1_0",
        "convnext_atto", "convnext_tiny",
    )  # fmt: skip
    networks = [
        *(Imported(name, photo, (1000,)) for name in classifiers),
        Imported("lraspp_mobilenet_v3_large", photo, (21, side, side)),
        Imported("fcn_resnet50", photo, (21, side, side)),
        Imported("unet", photo, (2, side, side)),
        Imported("unet_bilinear", photo, (2, side, side)),
        Imported("espcn", (1, side, side), (1, 3 * side, 3 * side), regression=True),
        Imported("dcgan", (100, 1, 1), (3, 64, 64), regression=True),
        Imported("m5", (1, 16000), (35,)),
    ]
    return {network.name: network for network in networks}


# Those that are also timed in bfloat16, with the batch of their training step.
LARGE = {"resnet18": 16, "resnet50": 8, "mobilenet_v2": 16, "efficientnet_b0": 16}
