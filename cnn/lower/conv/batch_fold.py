"""A batch norm that a widening 1×1 convolution does in its weights, with the batch's statistics.

cnn_ext/ops/covariance.pyx has the formulas.
"""

from dataclasses import replace

from cnn.core.arrays import Array
from cnn.core.parameter import Parameter
from cnn.graph.node import Node
from cnn.lower import batch_norm
from cnn.lower.conv.methods import add_pass
from cnn.lower.conv.passes import Convolution, Pass
from cnn.plan.builder import Plan, Value


def _matrix(storage: Array) -> Array:
    return storage.reshape(storage.shape[-2:])


class BatchFold:
    """`weight` and `bias` stand in for the convolution's, in all three of its passes."""

    def __init__(self, plan: Plan, conv: Convolution, norm: Node) -> None:
        self.plan, self.conv, self.norm, kernels = plan, conv, norm, plan.kernels
        x, outputs = conv.x, conv.y.channels
        plan.add(products := kernels.OuterProducts(x), "covariance")
        assert products.sums
        plan.add(covariance := kernels.Covariance(products.sums, x), "covariance")
        z = kernels.ProjectedMoments(covariance, _matrix(conv.weight.storage), outputs)
        plan.add(z, "statistics")
        batch_norm.add_statistics(
            plan, norm, z.moments, table := batch_norm.new_table(plan, outputs)
        )
        self.shared = z, table
        learning = x.needs_gradient or any(map(plan.learns, (conv.weight, *norm.weights.values())))
        self.weight, self.bias = (
            Parameter.later(shape, dtype=plan.dtype, learned=learning)
            for shape in (conv.weight.shape, (outputs,))
        )
        folded = _matrix(self.weight.storage), self.bias.storage
        plan.add_derived(kernels.FoldWeights(*self.shared, *folded), "fold", self.weight, self.bias)

    def add_backward(self) -> None:
        """After the convolution's own."""
        plan, kernels, x = self.plan, self.plan.kernels, self.conv.x
        if not plan.learns(self.weight):
            return
        found = _matrix(plan.gradient_now(self.weight)), plan.gradient_now(self.bias)
        dweight = _matrix(plan.room_for_gradient(self.conv.weight, self.weight.storage.shape))
        affine = batch_norm.affine_gradients(plan, self.norm)
        plan.add(kernels.UnfoldGradients(dweight, *affine, *self.shared, *found), "unfold")
        if x.needs_gradient:
            self._complete_dx(x)

    def _complete_dx(self, x: Value) -> None:
        plan, kernels = self.plan, self.plan.kernels
        weight = Parameter.later((x.channels, x.channels, 1, 1), dtype=plan.dtype)
        bias = plan.zeros(x.pitch)
        op = kernels.StatisticsWeights(*self.shared, _matrix(weight.storage), bias)
        plan.add_derived(op, "unfold", weight)
        dx, epilogue = plan.value(x.shape), kernels.Epilogue(bias, plan.take_gradient(x))
        conv = replace(self.conv, weight=weight, y=dx)
        add_pass(plan, Pass(conv, "y", plan.recall(x), dx, True, epilogue), "statistics dx")
        plan.send(x, dx)
