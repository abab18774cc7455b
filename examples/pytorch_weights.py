"""Train a PyTorch module with cnn, and hand the weights back. Needs: pip install torch."""

import numpy as np
import torch
from torch import nn

import cnn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.gate, self.head = nn.Conv2d(8, 8, 1), nn.Linear(8, 10)

    def forward(self, x):
        x = self.stem(x)
        x = x * torch.sigmoid(self.gate(x))
        return self.head(x.mean((2, 3)))


module = Net().eval()
x = np.random.default_rng(0).random((4, 1, 28, 28), np.float32)

model = cnn.from_torch(module, input_shape=(1, 28, 28))
trainer = cnn.Trainer(model, cnn.SGD(lr=0.1))
for _ in range(10):
    trainer.step(x, [0, 1, 2, 3])
module.load_state_dict({key: torch.tensor(array) for key, array in model.state_dict().items()})

difference = np.abs(model(x) - module(torch.from_numpy(x)).detach().numpy()).max()
print(f"the outputs differ by {difference:.1e}")
assert difference < 1e-4
