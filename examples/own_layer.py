"""A layer and a loss written in NumPy, checked, trained between compiled layers, and saved."""

import numpy as np

import cnn


class PReLU(cnn.Layer):
    """A leaky ReLU that learns a slope for each feature."""

    def __init__(self, features):
        super().__init__(slope=np.full(features, 0.25))

    def compute(self, x, slope):
        return np.where(x > 0, x, slope * x)

    def gradient(self, x, dy, slope):
        dx = np.where(x > 0, dy, slope * dy)
        return dx, {"slope": (dy * np.minimum(x, 0)).sum(axis=0)}


class SquaredHinge(cnn.Loss):
    """Wants the right class's score above 1, and the others below -1."""

    takes_labels = True

    def compute(self, output, target):
        sign = np.where(np.arange(output.shape[1]) == target[:, None], 1, -1)
        shortfall = np.maximum(1 - sign * output, 0)
        return (shortfall**2).sum() / len(output), -2 * sign * shortfall / len(output)


print(cnn.check_gradients(PReLU(5), np.random.default_rng(0).standard_normal((4, 5))))

data = cnn.load_dataset("mnist")
model = cnn.Sequential(cnn.Flatten(), cnn.Linear(784, 64), PReLU(64), cnn.Linear(64, 10), seed=0)
trainer = cnn.Trainer(model, cnn.Adam(lr=0.003), loss=SquaredHinge())
trainer.fit(data.train.images, data.train.labels, epochs=1, schedule=cnn.Cosine())
model.save("own.safetensors")

model = cnn.load("own.safetensors", layers=[PReLU])  # a file never names code to import
print(f"test accuracy {(model.predict(data.test.images) == data.test.labels).mean():.2%}")
