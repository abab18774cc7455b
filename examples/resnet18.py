"""Take ResNet-18 with its ImageNet weights, and give it a head for classes of your own.

It downloads 47 MB once, and writes stripes.safetensors in the current folder.
"""

import numpy as np

import cnn

rng = np.random.default_rng(0)
labels = np.array(["upright", "level"] * 32)
images = rng.integers(256, size=(64, 3, 1, 64), dtype=np.uint8).repeat(64, axis=2)
images[1::2] = images[1::2].copy().swapaxes(2, 3)

model = cnn.pretrained("resnet18", classes=["upright", "level"], seed=0)
model.frozen = True
model.fc.frozen = False
cnn.Trainer(model, cnn.Adam(lr=0.01)).fit(images[:48], labels[:48], epochs=10, batch_size=16)
model.save("stripes.safetensors")

answers = cnn.load("stripes.safetensors").predict(images[48:])
print(*answers)
assert list(answers) == ["upright", "level"] * 8
