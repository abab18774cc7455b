"""Starting from a trained network: a new head, fitted first, and the layers that stay frozen."""

import math
import os
from typing import Any

import numpy as np

from cnn import nn
from cnn.app.config import Config
from cnn.data import Dataset
from cnn.formats.foreign import load_for_files
from cnn.graph.node import Node
from cnn.models import ends
from cnn.models.module import Module
from cnn.nn.optim import AdamW
from cnn.training.loop import Loop
from cnn.training.problem import Problem
from cnn.training.recipe import Recipe
from cnn.training.schedules import OneCycle
from cnn.training.team import Team

USUAL_WEIGHT = 0.057  # in the weaker layers of the network that the preset finetune names
HEAD_SAMPLES, HEAD_STEPS, HEAD_BATCH = 8000, 300, 64
# About the most that one step of the head may move a sample's output against another's.
SCORE_REACH, NUMBER_REACH = 2.0, 0.8


def is_pretrained_name(init: str) -> bool:
    from cnn.models.pretrained import NAMES

    return init in NAMES


def is_pretrained(init: str) -> bool:
    """Whether `init` is for `cnn.pretrained`: one of its names, or a folder of timm's files."""
    folder = os.path.expanduser(init)
    return is_pretrained_name(init) or os.path.isfile(os.path.join(folder, "config.json"))


def open_model(init: str) -> Module:
    from cnn.models.pretrained import NAMES, pretrained

    if is_pretrained(init):
        return pretrained(init)
    if not os.path.lexists(os.path.expanduser(init)):
        raise ValueError(
            f"{init}: No such file or folder, nor a pretrained network: {', '.join(NAMES)}"
        )
    return load_for_files(init)


def knows(saved: Module, data: Dataset, outputs: int) -> bool:
    """Whether the outputs of `saved` mean what the targets of `data` do."""
    names = [list(map(str, classes or range(outputs))) for classes in (saved.classes, data.classes)]
    same_task = (saved.task or "classification") == data.task
    return same_task and names[0] == names[1] and ends.ending(saved)[0][0] == outputs


def replace_head(model: Module, outputs: int) -> None:
    """Give `model` a new last layer, with that many outputs."""
    name = _head(model).name
    old = model.get_submodule(name)
    for kind in nn.Linear, nn.Conv2d, nn.Conv1d, nn.ConvTranspose2d, nn.ConvTranspose1d:
        if isinstance(old, kind) and old.config().get("groups", 1) == 1:
            size = "out_features" if kind is nn.Linear else "out_channels"
            arguments: dict[str, Any] = old.config() | {size: outputs, "bias": True}
            model.set_submodule(name, kind(**arguments))
            model.classes = model.task = None
            return
    raise ValueError(f"the model to start from ends in {old!r}, which cannot be given new outputs")


def end_in_scores(model: Module) -> None:
    """Drop a last Softmax, LogSoftmax or Sigmoid: the presets' losses apply their own."""
    last = ends.last_operator(model.graph())
    kinds = nn.Softmax, nn.LogSoftmax, nn.Sigmoid
    if last.name and isinstance(model.get_submodule(last.name), kinds):
        model.set_submodule(last.name, nn.Identity())


def copy_weights(saved: Module, model: Module, with_head: bool) -> None:
    """Into a config's own network, which must match."""
    head = f"{_head(model).name}."
    fresh = model.state_dict()
    start = len(fresh) if with_head else [key.startswith(head) for key in fresh].index(True)
    try:
        model.load_state_dict(saved.state_dict() | dict(list(fresh.items())[start:]))
    except ValueError as error:
        raise ValueError(
            f"the model to start from was made for images of shape {saved.input_shape}, and its "
            f"weights do not fit this network on {model.input_shape}: {error}"
        ) from error


def rate_factor(model: Module) -> float:
    """Adam's steps have one size whatever the weights', so small weights need a smaller rate.

    The weaker layers set it: folding batch norms in, as exporters do, leaves some very small.
    The square was chosen on validation data.
    """
    weights = [node.weights["weight"].value for node in _layers(model)]
    size = np.quantile([np.sqrt(np.mean(np.square(weight))) for weight in weights], 0.1)
    return float(np.clip((size / USUAL_WEIGHT) ** 2, 0.1, 1))


def freeze(model: Module, config: Config) -> None:
    """Apply the keys `freeze` and `freeze_statistics`."""
    if config.freeze:
        layers = _layers(model)
        _freeze_before(model, layers[round(config.freeze * (len(layers) - 1))])
    for node in model.graph().nodes if config.freeze_statistics else ():
        for parameter in node.weights.values():
            parameter.frozen |= node.op == "batch_norm" and not parameter.learned


def fit_head(model: Module, problem: Problem, config: Config) -> None:
    """Train the last layer alone, on features that are computed once.

    The large gradients of a random head would undo what the other layers know.
    """
    was_frozen = {parameter: parameter.frozen for parameter in model.graph().parameters()}
    rate = head_rate(model, problem)
    for parameter in (head := _head(model)).weights.values():
        parameter.assign(0)
    _freeze_before(model, head)
    part = problem.subset(HEAD_SAMPLES)
    part.validation = None
    recipe = head_recipe(config, len(part.training))
    loop = Loop(model, AdamW(rate), part, recipe, Team(), progress=False)
    loop.begin(None)
    loop.run()
    for parameter, frozen in was_frozen.items():
        parameter.frozen = frozen


def head_rate(model: Module, problem: Problem) -> float:
    """Adam's steps have one size whatever the features', so small features need a larger rate.

    Their spread is read from the head's outputs, which leaves its weights random signs.
    """
    weight = (head := _head(model)).weights["weight"]
    weight.assign(np.random.default_rng(0).choice([-1, 1], weight.shape))
    blocks = problem.subset(24).training.blocks()
    outputs = np.concatenate([model.activations(x, head.name) for x, _ in blocks])
    spread = outputs.std(0).mean() * math.sqrt(weight.size / outputs.shape[1])
    reach = NUMBER_REACH if problem.task.name == "regression" else SCORE_REACH
    return reach / max(20, float(spread))


def head_recipe(config: Config, samples: int) -> Recipe:
    epochs = max(5, math.ceil(HEAD_STEPS / math.ceil(samples / HEAD_BATCH)))
    return Recipe(epochs, HEAD_BATCH, OneCycle(), [], None, None, config.seed, bool(config.balance))


def _layers(model: Module) -> list[Node]:
    kinds = ("conv", "conv_transpose", "linear")
    if layers := [node for node in model.graph().nodes if node.op in kinds]:
        return layers
    raise ValueError("the model has no Linear layer or convolution to train")


def _head(model: Module) -> Node:
    return _layers(model)[-1]


def _freeze_before(model: Module, layer: Node) -> None:
    for node in model.graph().nodes:
        if node.weights == layer.weights:
            return
        for parameter in node.weights.values():
            parameter.frozen |= parameter.stored
