# The interface that each kernel set's module has: _baseline, _avx2, _avx512 and _float64.

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from cnn_ext.engine import Op, Tensor

_Array = NDArray[Any]

lanes: int

# product.pyx

class FmaPeak(Op):
    def __init__(self, rounds: int, threads: int) -> None: ...

# layout.pyx

class Transfer(Op):
    def __init__(self, tensor: Tensor, image: Tensor, port: int, outward: bool) -> None: ...

class Flatten(Op):
    def __init__(self, image: Tensor, row: Tensor, backward: bool) -> None: ...

# sums.pyx

class PixelOp(Op):
    def __init__(self, tensors: tuple[Tensor, ...], cycles_per_vector: float) -> None: ...

class BiasGradient(PixelOp):
    def __init__(self, dy: Tensor, winners: Tensor | None = None) -> None: ...

class AddSums(Op):
    def __init__(self, partial: Tensor, gradient: _Array) -> None: ...

# conv.pyx

class PackWeights(Op):
    packed: _Array
    def __init__(
        self,
        weight: _Array,
        outputs: int,
        groups: int,
        taps: _Array,
        transposed: bool,
        scale: _Array | None,
        allocate: Callable[..., _Array],
    ) -> None: ...

class Sweep(Op):
    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        down: Any,
        across: Any,
        groups: int,
        gap: int = 0,
        pooled: bool = False,
    ) -> None: ...

class Filter(Sweep):
    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        down: Any,
        across: Any,
        groups: int,
        packed: _Array,
        bias: _Array | None,
        rectify: bool,
        pooled: bool = False,
        winners: Tensor | None = None,
    ) -> None: ...

class Correlate(Filter):
    def __init__(
        self, source: Tensor, target: Tensor, down: Any, across: Any, *arguments: Any
    ) -> None: ...

class ConvWeightGradient(Sweep):
    def __init__(
        self, x: Tensor, dy: Tensor, down: Any, across: Any, groups: int, pooled: bool = False
    ) -> None: ...

# strips.pyx

def strips_cover(width: int) -> bool: ...

class StripCorrelate(Filter):
    def __init__(self, *arguments: Any) -> None: ...

class StripWeightGradient(ConvWeightGradient):
    def __init__(
        self, x: Tensor, dy: Tensor, down: Any, across: Any, winners: Tensor | None
    ) -> None: ...

# depthwise.pyx

class DepthwiseSweep(Op):
    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        down: Any,
        across: Any,
        kernel_width: int,
        tap_step: int,
    ) -> None: ...

class DepthwiseCorrelate(DepthwiseSweep):
    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        down: Any,
        across: Any,
        kernel_width: int,
        weight: _Array,
        scale: _Array | None,
        bias: _Array | None,
        rectify: bool,
    ) -> None: ...

class DepthwiseWeightGradient(DepthwiseSweep):
    def __init__(self, x: Tensor, dy: Tensor, down: Any, across: Any) -> None: ...

# scatter.pyx

class ScatterGradient(Op):
    def __init__(self, dy: Tensor, dx: Tensor, down: Any, across: Any, packed: _Array) -> None: ...

# patches.pyx

def vectors_held(vectors: int) -> int: ...

class PatchSweep(Sweep):
    def __init__(self, x: Tensor, dy: Tensor, down: Any, across: Any, pooled: bool) -> None: ...

class PatchWeightGradient(PatchSweep):
    def __init__(self, x: Tensor, dy: Tensor, down: Any, across: Any) -> None: ...

class AddPatchSums(AddSums):
    def __init__(self, partial: Tensor, gradient: _Array, x: Tensor) -> None: ...

# winners.pyx

class WinnersWeightGradient(PatchSweep):
    def __init__(self, x: Tensor, dy: Tensor, down: Any, across: Any, winners: Tensor) -> None: ...

class BorderWeights(Op):
    def __init__(self, weight: _Array, outputs: int, allocate: Callable[..., _Array]) -> None: ...

class WinnersInputGradient(Op):
    def __init__(
        self,
        dy: Tensor,
        dx: Tensor,
        down: Any,
        across: Any,
        winners: Tensor,
        weights: BorderWeights,
    ) -> None: ...

# winograd.pyx

class WinogradWeights(PackWeights): ...

class Tiled(Op):
    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        down: Any,
        across: Any,
        allocate: Callable[..., _Array],
    ) -> None: ...

class WinogradCorrelate(Tiled):
    def __init__(
        self,
        source: Tensor,
        target: Tensor,
        down: Any,
        across: Any,
        packed: _Array,
        bias: _Array | None,
        rectify: bool,
        pooled: bool,
        winners: Tensor | None,
        allocate: Callable[..., _Array],
    ) -> None: ...

class WinogradWeightGradient(Tiled):
    def __init__(
        self,
        x: Tensor,
        dy: Tensor,
        down: Any,
        across: Any,
        allocate: Callable[..., _Array],
    ) -> None: ...

# linear.pyx

class Dense(Op):
    def __init__(self, inputs: Tensor, outputs: Tensor) -> None: ...

class LinearForward(Dense):
    def __init__(
        self, x: Tensor, y: Tensor, weight: _Array, bias: _Array | None, rectify: bool
    ) -> None: ...

class LinearBackward(Dense):
    def __init__(self, dy: Tensor, dx: Tensor, weight: _Array) -> None: ...

class LinearWeightGradient(Dense):
    def __init__(self, x: Tensor, dy: Tensor, gradient: _Array) -> None: ...

class ReorderWeights(Op):
    def __init__(self, flat: _Array, reordered: _Array, image: Tensor, backward: bool) -> None: ...

# pool.pyx

class Pool(Op):
    def __init__(
        self,
        image: Tensor,
        pooled: Tensor,
        rows: _Array,
        columns: _Array,
        halving: bool,
        winners: Tensor | None,
        rectify: bool = False,
    ) -> None: ...

class MaxPoolForward(Pool): ...
class PoolBackward(Pool): ...
class AvgPoolForward(Pool): ...

# norm.pyx

MEAN: int
INVERSE_STD: int
SCALE: int
SHIFT: int
MEAN_DY: int
MEAN_DY_XHAT: int
XHAT_ERROR: int
NORM_TABLE_ROWS: int

class NormMoments(PixelOp):
    def __init__(self, x: Tensor) -> None: ...

class NormTable(Op):
    def __init__(
        self,
        table: _Array,
        channels: int,
        eps: float,
        gamma: _Array | None,
        beta: _Array | None,
        running_mean: _Array | None,
        running_var: _Array | None,
        folded_bias: _Array | None = None,
    ) -> None: ...

class NormStatistics(NormTable):
    def __init__(
        self, moments: Tensor, momentum: float, batches: _Array, *table_arguments: Any
    ) -> None: ...

class NormPass(PixelOp):
    def __init__(self, tensors: tuple[Tensor, ...], table: _Array, rectify: bool) -> None: ...

class NormForward(NormPass): ...

class NormGradientSums(NormPass):
    def __init__(self, tensors: tuple[Tensor, ...], table: _Array, rectify: bool) -> None: ...

class NormGradients(Op):
    def __init__(
        self,
        partial: Tensor,
        table: _Array,
        values: float,
        dgamma: _Array | None,
        dbeta: _Array | None,
    ) -> None: ...

class NormBackward(NormPass):
    def __init__(
        self, tensors: tuple[Tensor, ...], table: _Array, rectify: bool, from_batch: bool
    ) -> None: ...

# planes.pyx

class PlaneOp(Op):
    def __init__(self, tensors: tuple[Tensor, ...], table: _Array) -> None: ...

class PlaneMoments(PlaneOp):
    def __init__(self, tensors: tuple[Tensor, ...], table: _Array) -> None: ...

class PlaneForward(PlaneOp): ...

class PlaneGradientSums(PlaneOp):
    def __init__(self, tensors: tuple[Tensor, ...], table: _Array) -> None: ...

class PlaneBackward(PlaneOp):
    def __init__(self, tensors: tuple[Tensor, ...], table: _Array, from_batch: bool) -> None: ...

# activation.pyx

RELU: int
LEAKY_RELU: int
RELU6: int
SIGMOID: int
TANH: int
SILU: int
GELU: int
GELU_TANH: int
ADD: int
ADD_RELU: int

class Pointwise(Op):
    def __init__(
        self, kind: int, backward: bool, a: Tensor, b: Tensor, out: Tensor, slope: float = 0
    ) -> None: ...

class SoftmaxForward(PixelOp):
    def __init__(self, x: Tensor, y: Tensor) -> None: ...

class SoftmaxBackward(PixelOp):
    def __init__(self, y: Tensor, dy: Tensor, dx: Tensor) -> None: ...

# dropout.pyx

class DrawKey(Op):
    def __init__(self, state: _Array, key: _Array) -> None: ...

class Dropout(Op):
    def __init__(
        self, source: Tensor, target: Tensor, key: _Array, p: float, whole_channels: bool
    ) -> None: ...

# loss.pyx

SQUARED_ERROR: int
BINARY_ENTROPY: int
BINARY_ENTROPY_OF_LOGITS: int

class LossOp(Op):
    def __init__(
        self, y: Tensor, dy: Tensor, scale: _Array | None, results: _Array, weights: _Array
    ) -> None: ...

class CrossEntropy(LossOp):
    def __init__(self, port: int, smoothing: float, ignored: int, *common: Any) -> None: ...

class PointwiseLoss(LossOp):
    def __init__(
        self, kind: int, target: Tensor, positive_weights: _Array, *common: Any
    ) -> None: ...

class LossTotal(Op):
    def __init__(self, scale: _Array | None, results: _Array, totals: _Array) -> None: ...

# optim.pyx

RATE: int
DECAY: int
FIRST: int
SECOND: int
EPSILON: int
VARIANT: int
CLIP_NORM: int
CLIP_SCALE: int
SETTING_COUNT: int

class CountStep(Op):
    def __init__(self, steps: _Array) -> None: ...

class SumSquares(Op):
    def __init__(self, gradient: _Array, totals: _Array) -> None: ...

class ClipScale(Op):
    def __init__(self, squares: _Array, settings: _Array) -> None: ...

class Update(Op):
    def __init__(
        self,
        settings: _Array,
        steps: _Array,
        weights: _Array,
        gradient: _Array,
        first: _Array,
        second: _Array | None = None,
    ) -> None: ...

class SgdUpdate(Update): ...
class AdamUpdate(Update): ...
