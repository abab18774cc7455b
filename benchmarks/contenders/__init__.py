"""Who is timed, and on what.

Each library has a module here with a function for each task that it can do. The function takes a
`Case` and the contender's options, and returns the call to time:

- `train`: one update from a NumPy batch; the call returns the loss as a float.
- `infer`: from a NumPy batch to NumPy outputs.
- `passes`: forward and backward; the call returns the output, dx and the parameters' gradients.
- `loss`: a network's one layer is a loss; the call returns its value and its gradient.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.networks import Array, Imported, Network, Shape

Call = Callable[[], Any]
LR, MOMENTUM, WEIGHT_DECAY = 0.01, 0.9, 1e-4
CACHE = Path.home() / ".cache" / "cnn-benchmarks"  # of the peers' compilers, and of ONNX files


@dataclass(frozen=True)
class Case:
    """A task and its data, which are the same in every process."""

    task: Literal["train", "infer", "passes", "loss"]
    network: Network | Imported
    batch: int
    channels_last: bool = False  # how x and dy lie in memory; their shape is always NCHW

    @property
    def described(self) -> Network:
        assert isinstance(self.network, Network)
        return self.network

    @property
    def regression(self) -> bool:
        return isinstance(self.network, Imported) and self.network.regression

    @property
    def lr(self) -> float:
        """Deep networks of random weights diverge at the usual rate."""
        return LR / 100 if isinstance(self.network, Imported) else LR

    def x(self) -> Array:
        return self._draw(self.network.input_shape, seed=1)

    def dy(self) -> Array:
        return self._draw(self.network.shape, seed=2)

    def targets(self) -> Array:
        """Values, or a class for each sample or pixel."""
        if self.regression:
            return self.dy()
        classes, *sides = self.network.shape
        return np.random.default_rng(3).integers(classes, size=(self.batch, *sides))

    def _draw(self, shape: Shape, seed: int) -> Array:
        values = np.random.default_rng(seed).random((self.batch, *shape), np.float32)
        values -= 0.5
        if self.channels_last and values.ndim == 4:
            return values.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
        return values


@dataclass(frozen=True)
class Contender:
    module: str
    options: dict[str, Any] = field(default_factory=dict)
    threads: int | None = None  # None: as many as everyone has

    @property
    def bfloat16(self) -> bool:
        return bool(self.options.get("bfloat16"))


CONTENDERS = {
    "cnn": Contender("with_cnn"),
    "cnn-1": Contender("with_cnn", threads=1),
    "torch": Contender("with_torch"),
    "torch-nhwc": Contender("with_torch", {"channels_last": True}),
    "torch-compile": Contender("with_torch", {"channels_last": True, "compiled": True}),
    "jax": Contender("with_jax"),
    "ort": Contender("with_onnxruntime"),
    "ort-1": Contender("with_onnxruntime", threads=1),
    "openvino": Contender("with_openvino"),
    "openvino-1": Contender("with_openvino", threads=1),
}
for _name in ("cnn", "torch-nhwc", "torch-compile", "openvino"):
    _plain = CONTENDERS[_name]
    CONTENDERS[f"{_name}-bf16"] = Contender(_plain.module, _plain.options | {"bfloat16": True})

EAGER_PEERS = ("torch", "torch-nhwc")
TRAINING_PEERS = (*EAGER_PEERS, "torch-compile", "jax")
FLOAT32_PEERS = (*TRAINING_PEERS, "ort", "ort-1", "openvino", "openvino-1")
PEERS = tuple(name for name in CONTENDERS if not name.startswith("cnn"))


def threads() -> int:
    """The thread count that this worker process was started with."""
    return int(os.environ["OMP_NUM_THREADS"])
