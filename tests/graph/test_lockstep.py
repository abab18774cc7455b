"""One source text, run with PyTorch's names and with ours, trains to the same weights."""

from pathlib import Path

import numpy as np
import pytest
from support import porting
from support.checks import assert_close

import cnn

TEXT = Path(__file__).with_name("written_for_pytorch.py").read_text()
INPUTS = {
    "SqueezeAndExcitation": [(3, 10, 10)],
    "DenseNet": [(3, 8, 8)],
    "Inception": [(3, 13, 13)],
    "Siamese": [(1, 12, 12), (1, 12, 12)],
    "Digits": [(1, 28, 28)],
}


@pytest.mark.parametrize("name", INPUTS)
def test_training_keeps_step_with_pytorch(torch, name):
    from support import twin

    model, rng = porting.module(TEXT, name, seed=0), np.random.default_rng(0)
    model.graph(*INPUTS[name])
    module, start = twin.module_of(model), model.state_dict()
    optimizer = cnn.SGD(lr=0.003, momentum=0.9, weight_decay=0.01)
    loss = cnn.NLLLoss() if name == "Digits" else cnn.CrossEntropyLoss()
    trainer, theirs = cnn.Trainer(model, optimizer, loss), twin.optimizer_of(optimizer, module)
    for _ in range(5):
        x = tuple(rng.standard_normal((6, *shape), np.float32) for shape in INPUTS[name])
        inputs, labels = [torch.tensor(one).double() for one in x], rng.integers(10, size=6)
        with twin.training_like(model, module, x):
            expected = twin.loss_of(loss)(module(*inputs), torch.tensor(labels))
        theirs.zero_grad()
        expected.backward()
        theirs.step()
        actual = trainer.step(x if len(x) > 1 else x[0], labels)
        assert actual == pytest.approx(expected.item(), rel=1e-4)
    assert list(start) == list(module.state_dict())
    for key, value in module.state_dict().items():  # how far each has moved, to see small errors
        moved = model.state_dict()[key] - start[key]
        assert_close(moved, value.numpy() - start[key], 1e-3, floor=1e-3, what=key)
    assert_close(model(*x), module.eval()(*inputs).detach(), 1e-4)
