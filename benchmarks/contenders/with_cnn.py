"""cnn, through its public interface only."""

from typing import Any

import cnn
from benchmarks.contenders import LR, MOMENTUM, WEIGHT_DECAY, Call, Case
from benchmarks.networks import Layer, Network


def _layer(layer: Layer) -> Any:
    branches = {name: cnn.Sequential(*map(_layer, part)) for name, part in layer.branches.items()}
    return getattr(cnn, layer.kind)(**layer.options, **branches)


def build(network: Network) -> cnn.Sequential:
    model = cnn.Sequential(*map(_layer, network.layers), input_shape=network.input_shape)
    model.load_state_dict(network.state_dict())
    return model


def trainer(network: Network) -> cnn.Trainer:
    optimizer = cnn.SGD(lr=LR, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY)
    return cnn.Trainer(build(network), optimizer)


def train(case: Case) -> Call:
    step, x, labels = trainer(case.network).step, case.x(), case.labels()
    return lambda: step(x, labels)


def infer(case: Case) -> Call:
    model, x = cnn.load(case.file) if case.file else build(case.network), case.x()
    return lambda: model(x)


def passes(case: Case) -> Call:
    layer, x, dy = build(case.network)[0], case.x(), case.dy()
    return lambda: (
        layer.forward(x),
        layer.backward(dy),
        *map(layer.grads.get, sorted(layer.grads)),
    )
