"""Matrix products and normalisations, as layers that hold the file's weights."""

import math
from typing import Any

import numpy as np

import cnn.nn as nn
from cnn.core.arrays import Array
from cnn.formats.onnx.reading.batch import Batch, reshape, reshaped_from
from cnn.formats.onnx.reading.node import Node, Operator
from cnn.formats.onnx.reading.pointwise import combine
from cnn.nn.functions.activation import over_neighbours

AFFINE = ("weight", "bias")


def loaded(layer: nn.Layer, **arrays: Array | None) -> nn.Layer:
    layer.load_state_dict({key: array for key, array in arrays.items() if array is not None})
    return layer


def _swapped(x: Batch) -> Batch:
    return x.permuted([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _times(x: Batch, weight: Array) -> Batch:
    """x @ weight.T"""
    if weight.ndim != 2:
        raise ValueError(f"its constant must be a matrix, and has shape {weight.shape}")
    x, _ = x.along(-1)
    layer = loaded(nn.Linear(weight.shape[1], weight.shape[0], bias=False), weight=weight)
    pixels = Batch(reshaped_from(x.tensor), x.axis)
    if x.tensor.node.op == "reshape" and pixels.shape[1:][-1:] == x.shape[-1:]:
        # Keras makes rows of an image's pixels, and an image of them again afterwards.
        sizes = (*x.sizes[not x.whole : -1], len(weight))
        return x.holding(reshape(pixels.then(layer).tensor, sizes))
    return x.then(layer)


def _matmul(node: Node) -> Batch:
    x, other = node.inputs
    if not isinstance(other, Batch):
        return _times(x, node.weights(1).T)
    if isinstance(x, Batch) or other.rank < 2:
        raise ValueError("it is supported only between a batch and a constant matrix")
    return _swapped(_times(_swapped(other), node.weights(0)))


def _gemm(node: Node) -> Batch:
    x, weight, bias = _swapped(node.x) if node.get("transA") else node.x, *map(node.weights, (1, 2))
    alpha, beta = node.get("alpha", 1), node.get("beta", 1)
    weight = weight if node.get("transB") else weight.T
    y = _times(x, weight if alpha == 1 else weight * alpha)
    return y if bias is None else combine("add", y, bias * beta)


def _affine(node: Node, *more: str) -> dict[str, Any]:
    return {name: node.weights(index) for index, name in enumerate((*AFFINE, *more), 1)}


def _batch_norm(node: Node) -> Batch:
    if node.get("training_mode") or any(node.outputs[1:]):
        raise ValueError("training_mode=1 is not supported: call model.eval() before exporting")
    node.choice("spatial", 1)
    x, weights = node.x.batch_first(), _affine(node, "running_mean", "running_var")
    momentum = round(1 - node.get("momentum", 0.9), 7)  # ONNX names the share that is kept
    kind = nn.BatchNorm2d if x.rank == 4 else nn.BatchNorm1d
    layer = kind(weights["weight"].size, node.get("epsilon", 1e-5), momentum)
    return x.then(loaded(layer, **weights))


def _group_norm(node: Node) -> Batch:
    x, weights, eps = node.x.batch_first(), _affine(node), node.get("epsilon", 1e-5)
    node.choice("stash_type", 1)
    channels = weights["weight"].size
    groups = node.get("num_groups", channels)
    image = Batch(reshaped_from(x.tensor), x.axis)
    is_plain = (weights["weight"] == 1).all() and not weights["bias"].any()
    has_long_channels = (x.rank, image.rank) == (3, 4) and channels == groups == x.shape[1]
    if is_plain and has_long_channels and image.shape[1] % groups == 0:  # PyTorch's GroupNorm
        y = image.then(nn.GroupNorm(groups, image.shape[1], eps, affine=False))
        return x.holding(reshape(y.tensor, (groups, -1)))
    return x.then(loaded(nn.GroupNorm(groups, channels, eps), **weights))


def _layer_norm(node: Node) -> Batch:
    node.choice("stash_type", 1)
    first = range(node.x.rank)[node.get("axis", -1)]
    x, _ = node.x.along(*range(first, node.x.rank))
    shape = x.shape[first:]
    node.file.spend(8 * math.prod(shape))
    weights = {
        name: np.broadcast_to(array, shape)
        for name, array in _affine(node).items()
        if array is not None
    }
    layer = nn.LayerNorm(shape, node.get("epsilon", 1e-5), bias="bias" in weights)
    return x.then(loaded(layer, **weights))


def _local_response_norm(node: Node) -> Batch:
    x, size = node.x.batch_first(), node.get("size")
    constants = node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("bias", 1)
    return x.holding(over_neighbours(x.tensor, size, (size - 1) // 2, *constants))


OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _batch_norm,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LRN": _local_response_norm,
    "MatMul": _matmul,
}
