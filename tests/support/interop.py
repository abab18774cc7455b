"""Models that hold every built-in layer, for the tests that hand them to other libraries."""

import numpy as np

import cnn

SHAPE = (3, 17, 14)


def layers(nn, residual):
    """`nn` is cnn or torch.nn, which take the same arguments."""
    body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.SiLU())
    down = nn.Sequential(nn.Conv2d(8, 6, 3, 2, 1), residual(nn.Tanh()), nn.GELU("tanh"))
    return [
        nn.Conv2d(3, 8, (3, 2), padding=(2, 1), dilation=(2, 1), bias=False),
        nn.BatchNorm2d(8, eps=1e-3, momentum=0.3),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        residual(body),
        nn.Dropout2d(0.2),
        residual(down, nn.Conv2d(8, 6, 1, 2, groups=2)),
        nn.Sequential(nn.LeakyReLU(0.2), nn.BatchNorm2d(6, affine=False), nn.ReLU6()),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((4, 3)),
        nn.Flatten(),
        nn.Linear(72, 9),
        nn.BatchNorm1d(9),
        nn.GELU(),
        nn.Dropout(0.1),
        residual(nn.Sigmoid()),
        nn.Linear(9, 4, bias=False),
        nn.Softmax(1),
    ]


def torch_residual(body, shortcut=None):
    import torch

    class Residual(torch.nn.Module):
        def forward(self, x):
            return self.body(x) + (x if self.shortcut is None else self.shortcut(x))

    block = Residual()
    block.body, block.shortcut = body, shortcut
    return block


def batch(size, shape=SHAPE):
    return np.random.default_rng(size).standard_normal((size, *shape), np.float32)


def trained(model):
    """`model` after a step, so that no bias or statistic is at its starting value."""
    x = batch(8, model.input_shape)
    cnn.Trainer(model, cnn.Adam(lr=0.05), cnn.MSELoss()).step(x, np.cos(5 * model(x)))
    return model


def assert_close(actual, expected):
    expected = np.asarray(expected)
    tolerance = 2e-5 * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)
