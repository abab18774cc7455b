"""Runs a layer's graph, a loss or an optimiser on `cnn.reference`, in float64."""

import copy
from dataclasses import replace

import numpy as np
from support.checks import as_tuple, named

from cnn.graph.node import Node, in_order
from cnn.reference import (
    activations,
    arithmetic,
    convolution,
    interpolation,
    linear,
    losses,
    movement,
    normalization,
    optimizers,
    pooling,
)
from cnn.run.sessions import Training

FILES = (
    activations,
    arithmetic,
    convolution,
    interpolation,
    linear,
    movement,
    normalization,
    pooling,
)
FUNCTIONS = {name: function for file in FILES for name, function in vars(file).items()}


def values(parameter):
    return None if parameter is None else parameter.value.astype(np.float64)


def apply(node, inputs, batch, mask):
    """The node's result and backward pass. A graph's axes and shapes leave out the batch's."""
    op, given = node.op, dict(node.arguments)
    own = {name: values(parameter) for name, parameter in node.weights.items()}
    if "axis" in given:
        given["axis"] += 1
    if "axes" in given:
        given["axes"] = (0,) * (op == "permute") + tuple(axis + 1 for axis in given["axes"])
    if "shape" in given:
        given["shape"] = (batch, *given["shape"])
    match op, *inputs:
        case ("constant",):
            return np.full((batch, *node.shape), float(given["value"])), lambda dy: ()
        case ("weight",):
            return np.broadcast_to(own["value"], (batch, *node.shape)), lambda dy: [dy.sum(axis=0)]
        case "detach", x:
            return x, lambda dy: ()
        case "slice", x:
            part = slice(given["start"], given["stop"], given["step"])
            return movement.select(x, (slice(None),) * given["axis"] + (part,))
        case "dropout", x:
            return activations.dropout(x, mask, given["p"])
        case "batch_norm", _:
            running = None if given["from_batch"] else (own["running_mean"], own["running_var"])
            given = {"eps": given["eps"], "running": running}
        case "conv", x if given["padding"] == "same":
            window = own["weight"].shape[2:], given["stride"], given["dilation"]
            given["padding"] = convolution.same_padding(x.shape[2:], *window)
    return FUNCTIONS[op](*inputs, **given, **{k: own[k] for k in ("weight", "bias") if k in own})


def dropout_masks(layer, inputs):
    """What each dropout will keep, in order. That is the layer's choice, so a copy is asked."""
    shapes = [x.shape[1:] for x in inputs]
    if not any(node.op == "dropout" for node in layer.graph(*shapes, training=True).nodes):
        return []
    graph = copy.deepcopy(layer).graph(*shapes, training=True)
    dropouts = [node for node in graph.nodes if node.op == "dropout"]
    norms = [node for node in graph.nodes if node.arguments.get("from_batch")]
    needed = set(in_order([*graph.outputs, *norms]))
    drawn = [node for node in dropouts if node in needed]
    for node in drawn:  # each gets an input that is never zero, and lies as its own does
        for op in "tanh", "sigmoid":
            node.inputs = (Node(op, node.inputs, shape=node.shape),)
    graph = replace(graph, nodes=in_order(graph.nodes), outputs=drawn)
    finite = [np.ones(x.shape, np.float32) for x in inputs]
    found = Training(graph, len(finite[0])).forward(finite) if drawn else []
    return [found[drawn.index(node)] != 0 if node in needed else True for node in dropouts]


def run(layer, x, training=True):
    """y, and `backward(dy) -> (dx, grads)`. Several inputs or outputs are tuples."""
    inputs = [np.asarray(one, np.float64) for one in as_tuple(x)]
    try:
        graph = layer.graph(*(one.shape[1:] for one in inputs), training=training)
    except ValueError:
        if layer._has_users_forward:
            raise
        # Whether this input is too small for the layer is for the reference to say.
        graph = layer.graph(
            *((one.shape[1], *np.add(one.shape[2:], 99).tolist()) for one in inputs)
        )
    masks = iter(dropout_masks(layer, inputs) if graph.training else ())
    results, rules = dict(zip(graph.inputs, inputs, strict=True)), {}
    for node in graph.nodes[len(inputs) :]:
        mask = next(masks) if node.op == "dropout" else None
        arrays = [results[source] for source in node.inputs]
        results[node], rules[node] = apply(node, arrays, len(inputs[0]), mask)

    def backward(dy):
        sums = {}  # the gradient so far of each node and parameter

        def add(targets, gradients):
            for target, gradient in zip(targets, gradients, strict=False):
                if target is not None:
                    sums[target] = sums.get(target, 0) + gradient

        add(graph.outputs, [np.asarray(one, np.float64) for one in as_tuple(dy)])
        for node in reversed(rules):
            if node in sums:
                first = node.weights.get("value", node.weights.get("weight"))
                add([*node.inputs, first, node.weights.get("bias")], rules[node](sums[node]))
        dx = tuple(sums.get(node, np.zeros(results[node].shape)) for node in graph.inputs)
        grads = {key: sums[p] for key, p in layer._trainable().items() if p in sums}
        return dx if len(dx) > 1 else dx[0], grads

    y = tuple(results[node] for node in graph.outputs)
    return y if graph.several else y[0], backward


def passes(layer, x, dy):
    """As `checks.passes`."""
    y, backward = run(layer, x)
    dx, grads = backward(dy)
    return named(inference=run(layer, x, training=False)[0], y=y, dx=dx) | grads


def state_of(layer):
    return {key: value.astype(np.float64) for key, value in layer.state_dict().items()}


def running_statistics(layer, x):
    """What a batch norm's statistics become after it trains on x."""
    state = state_of(layer)
    count = state["num_batches_tracked"] + 1
    mean, variance = normalization.running_statistics(
        x.astype(np.float64),
        (state["running_mean"], state["running_var"]),
        1 / count if layer.momentum is None else layer.momentum,
    )
    return {"running_mean": mean, "running_var": variance, "num_batches_tracked": count}


LOSSES = {
    "BCELoss": losses.binary_cross_entropy,
    "BCEWithLogitsLoss": losses.binary_cross_entropy_with_logits,
    "CrossEntropyLoss": losses.cross_entropy,
    "L1Loss": losses.l1_loss,
    "MSELoss": losses.mse_loss,
    "NLLLoss": losses.nll_loss,
    "SmoothL1Loss": losses.smooth_l1_loss,
}


def evaluate(loss, output, target):
    """The loss's value and gradient."""
    return LOSSES[type(loss).__name__](np.asarray(output, np.float64), target, **loss.config())


def update(optimizer, weights, gradients, memories, step=None):
    """The weights after one step. `memories` has a dictionary for each."""
    settings, rule = optimizer.config(), getattr(optimizers, type(optimizer).__name__.lower())
    clipped = [gradient.astype(np.float64) for gradient in gradients.values()]
    if (largest := settings.pop("clip_norm")) is not None:
        clipped = optimizers.clip_norm(clipped, largest)
    gradients = dict(zip(gradients, clipped, strict=True))
    return {key: rule(w, gradients[key], memories[key], **settings) for key, w in weights.items()}
