"""Networks as they are written for PyTorch. `test_lockstep.py` runs them with both libraries."""

import torch
import torch.nn.functional as F
from torch import nn


class Excitation(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.squeeze = nn.AdaptiveAvgPool2d(1)
        self.gate = nn.Sequential(
            nn.Linear(channels, channels // 4),
            nn.ReLU(inplace=True),
            nn.Linear(channels // 4, channels),
            nn.Sigmoid(),
        )

    def forward(self, x):
        n, c, _, _ = x.size()
        return x * self.gate(self.squeeze(x).view(n, c)).view(n, c, 1, 1).expand_as(x)


class ExcitedBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.relu, self.excite = nn.ReLU(inplace=True), Excitation(outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.excite(self.bn2(self.conv2(out)))
        out += self.shortcut(x)
        return self.relu(out)


class SqueezeAndExcitation(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 12, 3, padding=1)
        self.blocks = nn.Sequential(ExcitedBlock(12, 12, 1), ExcitedBlock(12, 20, 2))
        self.fc = nn.Linear(20, 10)

    def forward(self, x):
        return self.fc(self.blocks(self.stem(x)).mean(dim=(2, 3)))


def preactivated(inputs, outputs, kernel):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv)


class DenseBlock(nn.Module):
    def __init__(self, inputs, growth, depth):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(preactivated(inputs + i * growth, 16, 1), preactivated(16, growth, 3))
            for i in range(depth)
        )

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


class DenseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 10, 3, padding=1), DenseBlock(10, 6, 3))
        self.features.add_module("transition", preactivated(28, 16, 1))
        self.features.add_module("pool", nn.AvgPool2d(2))
        self.features.add_module("second", DenseBlock(16, 16, 2))
        self.norm, self.classifier = nn.BatchNorm2d(48), nn.Linear(48, 10)

    def forward(self, x):
        x = F.relu(self.norm(self.features(x)), inplace=True)
        return self.classifier(torch.flatten(F.adaptive_avg_pool2d(x, (1, 1)), 1))


class Mixed(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.narrow = nn.Conv2d(inputs, 16, 1)
        self.square = nn.Sequential(nn.Conv2d(inputs, 6, 1), nn.ReLU(), nn.Conv2d(6, 9, 5, 1, 2))
        self.across = nn.Conv2d(inputs, 8, (1, 3), padding=(0, 1))
        self.down = nn.Conv2d(8, 8, (3, 1), padding=(1, 0))
        self.pooled = nn.Conv2d(inputs, 7, 1)

    def forward(self, x):
        branches = [
            self.narrow(x),
            self.square(x),
            self.down(F.relu(self.across(x))),
            self.pooled(F.avg_pool2d(x, kernel_size=3, stride=1, padding=1)),
        ]
        return torch.cat([F.relu(branch) for branch in branches], dim=1)


class Inception(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Mixed(3), Mixed(40)
        self.pool, self.fc = nn.MaxPool2d(3, 2, ceil_mode=True), nn.Linear(40 * 3 * 3, 10)

    def forward(self, x):
        x = self.pool(self.second(self.pool(self.first(x))))
        return self.fc(x.reshape(x.shape[0], -1))


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 7, 3, bias=False),
            nn.BatchNorm2d(7),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(7 * 5 * 5, 12),
        )
        self.head = nn.Linear(24, 10)

    def forward(self, left, right):
        a, b = self.encoder(left), self.encoder(right)
        return self.head(torch.cat((torch.abs(a - b), a * b / 4), 1))


class Digits(nn.Module):
    """The layers and calls of PyTorch's MNIST example."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3, 1), nn.Conv2d(32, 64, 3, 1)
        self.dropout1, self.dropout2 = nn.Dropout(0.25), nn.Dropout(0.5)
        self.fc1, self.fc2 = nn.Linear(9216, 128), nn.Linear(128, 10)

    def forward(self, x):
        x = F.relu(self.conv2(F.relu(self.conv1(x))))
        x = torch.flatten(self.dropout1(F.max_pool2d(x, 2)), 1)
        x = self.dropout2(F.relu(self.fc1(x)))
        return F.log_softmax(self.fc2(x), dim=1)
