"""Expressions that take each path of the fused passes and the gathers, beside PyTorch."""

import numpy as np
import pytest
from support.checks import assert_all_close, assert_same_bits, split

import cnn

IMAGES = [(3, 12, 4, 6), (2, 64, 6, 4), (2, 116, 18, 10)]


def shuffle(x, groups=2):
    n, c, h, w = x.shape
    return x.view(n, groups, c // groups, h, w).transpose(1, 2).reshape(n, c, h, w)


def shuffle_unit(m, x):
    kept, changed = x.chunk(2, 1)
    return shuffle(m.cat([kept, changed.tanh()], 1))


def dense_block(m, x):
    features = [x]
    for _ in range(6):
        features.append(m.cat(features, 1)[:, -16:].sigmoid() * 2)
    return m.cat(features, 1)


def long_chain(x):
    y = x
    for i in range(20):
        y = (y * 0.9 + x).tanh() if i % 2 else y - x / 3
    return y


# Each takes the library, its functions, the batch, and a weight with a number for each channel.
EXPRESSIONS = {
    "activations": lambda m, F, x, w: F.hardswish(3 * x) + F.hardsigmoid(3 * x) + F.mish(x),
    "more activations": lambda m, F, x, w: F.elu(x, 0.5) * F.softplus(x) - F.hardtanh(x, -0.5, 2),
    "roots": lambda m, F, x, w: (x.abs() + 1).sqrt().log() + (x * x + 1).rsqrt() + (-x).exp(),
    "powers": lambda m, F, x, w: x**2 + x**3 - x**0 + x**5 / 50 + (x.abs() + 1) ** -1.5 + x**1,
    "clamps": lambda m, F, x, w: m.maximum(x.clamp(-1, 0.5), x / 2) - m.minimum(x, x * x),
    "prelu": lambda m, F, x, w: F.prelu(x, w),
    "one slope": lambda m, F, x, w: F.prelu(x, w[:1]),
    "long chain": lambda m, F, x, w: long_chain(x),
    "channel gate": lambda m, F, x, w: x * (x.mean((2, 3), keepdim=True) * 3).sigmoid(),
    "pixel gate": lambda m, F, x, w: x / (2 + x.amax(1, keepdim=True).abs()) + x.sum(1, True),
    "sample gate": lambda m, F, x, w: x - x.mean((1, 2, 3), keepdim=True) * x.amax((1, 2, 3), True),
    "rows by columns": lambda m, F, x, w: x.mean(2, keepdim=True) * x.amax(3, keepdim=True),
    "channels and rows": lambda m, F, x, w: x.sum((1, 2)),
    "weight": lambda m, F, x, w: x * w.view(1, -1, 1, 1) + w.view(1, -1, 1, 1),
    "expand": lambda m, F, x, w: x[:, :1, :, :1].expand(-1, 20, -1, 3),
    "detach": lambda m, F, x, w: x * x.detach(),
    "softmax": lambda m, F, x, w: F.softmax(x, 1) + F.log_softmax(x, 1) + F.softmax(x, 3),
    "group norm": lambda m, F, x, w: F.silu(F.group_norm(x + 5, 4, w, w)),
    "instance norm": lambda m, F, x, w: F.instance_norm(x),
    "layer norm": lambda m, F, x, w: F.layer_norm(x.permute(0, 2, 3, 1), w.shape, w, w),
    "whole layer norm": lambda m, F, x, w: F.layer_norm(x, x.shape[1:]),
    "adaptive max": lambda m, F, x, w: F.adaptive_max_pool2d(x, 3),
    "global pools": lambda m, F, x, w: F.adaptive_avg_pool2d(x, 1) + F.adaptive_max_pool2d(x, 1),
    "1-D pools": lambda m, F, x, w: F.avg_pool1d(F.max_pool1d(x.flatten(2), 3, 2, 1), 2),
    "pixel shuffle": lambda m, F, x, w: F.pixel_shuffle(x, 2),
    "pixel unshuffle": lambda m, F, x, w: F.pixel_unshuffle(x, 2),
    "shuffle units": lambda m, F, x, w: shuffle_unit(m, shuffle_unit(m, shuffle_unit(m, x))),
    "dense block": lambda m, F, x, w: dense_block(m, x),
    "many parts": lambda m, F, x, w: m.cat([x[:, i % 9 : i % 9 + 1] for i in range(70)], 1),
    "cat of rows": lambda m, F, x, w: m.cat([x.relu(), x[:, :, 1::2], x], 2),
    "slices": lambda m, F, x, w: x[:, :9:3, 1:, ::2] * x[:, 2:11:3, :-1, 1::2],
    "transposes": lambda m, F, x, w: x.permute(0, 3, 1, 2).flatten(2),
    "cut across": lambda m, F, x, w: x.reshape(x.shape[0], 6, -1, 4),
    "flat and back": lambda m, F, x, w: x.flatten(1).tanh().view(x.shape[0], 4, -1),
    "constant pads": lambda m, F, x, w: F.pad(F.pad(x, (1, 2, 0, 1), value=2), (0, 1, 1, 0, 3, 40)),
    "reflect": lambda m, F, x, w: F.pad(x, (3, 1, 0, 2), "reflect"),
    "replicate": lambda m, F, x, w: F.pad(x, (0, 5, 0, 0), "replicate"),
    "circular": lambda m, F, x, w: F.pad(x.flatten(2), (2, 7), "circular"),
    "reflected channels": lambda m, F, x, w: F.pad(x.permute(0, 2, 3, 1), (2, 3, 1, 0), "reflect"),
    "nearest": lambda m, F, x, w: m.cat([F.interpolate(x, scale_factor=2)] * 2, 1),
    "many copies": lambda m, F, x, w: F.interpolate(x, scale_factor=5),
    "narrow result": lambda m, F, x, w: F.pixel_shuffle(x[:, :8].tanh(), 2),
    "narrow rows": lambda m, F, x, w: F.pixel_shuffle(x[:, :12], 2).flatten(1).tanh(),
    "channels last": lambda m, F, x, w: F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),
    "nearest, shrinking": lambda m, F, x, w: F.interpolate(x, (3, 7), mode="nearest-exact"),
    "bilinear": lambda m, F, x, w: F.interpolate(x, scale_factor=(2.5, 0.5), mode="bilinear"),
    "corners": lambda m, F, x, w: F.interpolate(x, (9, 13), mode="bilinear", align_corners=True),
    "linear": lambda m, F, x, w: F.interpolate(x.flatten(2), 31, mode="linear"),
}


class Expression(cnn.Module):
    def __init__(self, name, weight):
        super().__init__()
        self.name, self.w = name, cnn.Parameter(weight)

    def forward(self, x):
        return EXPRESSIONS[self.name](cnn, cnn.functional, x, self.w)


def ours(name, x, weight, dy):
    model = Expression(name, weight)
    results = {"inference": model(x), "y": model.forward(x), "dx": model.backward(dy)}
    return results | {"w": model.grads.get("w", np.zeros_like(weight))}


@pytest.mark.kernels
@pytest.mark.parametrize("shape", IMAGES, ids=str)
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_matches_pytorch_on_any_threads(torch, kernel_set, name, shape):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(size, np.float32) for size in (shape, shape[1]))
    tx, tw = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight))
    y = EXPRESSIONS[name](torch, torch.nn.functional, tx, tw)
    dy = rng.standard_normal(y.shape, np.float32)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    expected = {"inference": y, "y": y, "dx": tx.grad, "w": 0 * tw if tw.grad is None else tw.grad}
    expected = {key: value.detach().numpy() for key, value in expected.items()}
    assert_all_close(ours(name, x, weight, dy), expected)
    with split("shared out", 1):
        alone = ours(name, x, weight, dy)
    with split("shared out", 3):
        assert_same_bits(ours(name, x, weight, dy), alone)
    assert_all_close(alone, expected)


@pytest.mark.kernels
@pytest.mark.parametrize("name", [name for name in EXPRESSIONS if name != "detach"])
def test_an_expression_passes_the_gradient_check_in_float64(name):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(size, np.float32) for size in ((2, 12, 4, 6), 12))
    cnn.check_gradients(Expression(name, weight), x)
