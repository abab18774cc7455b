"""Read a PyTorch network through ONNX, and fine-tune it with a new last layer.

Needs: pip install ".[onnx]" torch onnxscript.
"""

import torch
from torch import nn

import cnn

network = nn.Sequential(nn.Conv2d(1, 8, 5, 2), nn.SiLU(), nn.Flatten(), nn.Linear(8 * 12 * 12, 3))
torch.onnx.export(network.eval(), (torch.zeros(1, 1, 28, 28),), "network.onnx", verbose=False)

body = cnn.load("network.onnx")[:-1]
model = cnn.Sequential(*body, cnn.Linear(None, 10), input_shape=body.input_shape)
print(model.summary())

data = cnn.load_dataset("mnist")
cnn.Trainer(model, cnn.Adam(lr=0.005)).fit(data.train.images, data.train.labels)
accuracy = (model.predict(data.test.images) == data.test.labels).mean()
print(f"test accuracy: {accuracy:.2%}")
assert accuracy > 0.93
