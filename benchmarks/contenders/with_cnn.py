"""cnn, through its public interface only."""

from typing import Any

import cnn
from benchmarks.contenders import LR, MOMENTUM, WEIGHT_DECAY, Call, Case
from benchmarks.networks import Imported, Layer, Network


def _layer(layer: Layer) -> Any:
    branches = {name: cnn.Sequential(*map(_layer, part)) for name, part in layer.branches.items()}
    return getattr(cnn, layer.kind)(**layer.options, **branches)


def build(network: Network) -> cnn.Sequential:
    model = cnn.Sequential(*map(_layer, network.layers), input_shape=network.input_shape)
    model.load_state_dict(network.state_dict())
    return model


def _optimizer(lr: float) -> cnn.SGD:
    return cnn.SGD(lr=lr, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY)


def trainer(network: Network) -> cnn.Trainer:
    return cnn.Trainer(build(network), _optimizer(LR))


def _model(case: Case, bfloat16: bool) -> Any:
    model: Any
    if isinstance(case.network, Imported):
        from benchmarks import torch_networks

        model = cnn.from_torch(torch_networks.build(case.network.name), case.network.input_shape)
    else:
        model = build(case.network)
    if bfloat16:
        model.precision = "bfloat16"
    return model


def train(case: Case, bfloat16: bool = False) -> Call:
    loss = cnn.MSELoss() if case.regression else cnn.CrossEntropyLoss()
    step = cnn.Trainer(_model(case, bfloat16), _optimizer(case.lr), loss).step
    x, targets = case.x(), case.targets()
    return lambda: step(x, targets)


def infer(case: Case, bfloat16: bool = False) -> Call:
    model, x = _model(case, bfloat16), case.x()
    return lambda: model(x)


def loss(case: Case) -> Call:
    function, x = _layer(case.described.layers[0]), case.x()
    targets = case.targets() if function.takes_labels else case.dy()
    return lambda: function(x, targets)


def passes(case: Case) -> Call:
    layer, x, dy = build(case.described)[0], case.x(), case.dy()
    return lambda: (
        layer.forward(x),
        layer.backward(dy),
        *map(layer.grads.get, sorted(layer.grads)),
    )
