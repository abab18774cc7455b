"""The training loop written out: forward, loss, backward, update."""

import numpy as np

import cnn

data = cnn.load_dataset("mnist")
images, labels = data.train.images, data.train.labels
model = cnn.Sequential(
    cnn.Conv2d(1, 8, 3), cnn.ReLU(), cnn.MaxPool2d(2), cnn.Flatten(), cnn.Linear(None, 10), seed=0
)
cross_entropy = cnn.CrossEntropyLoss()
optimizer = cnn.SGD(lr=0.03, momentum=0.9)

order = np.random.default_rng(0).permutation(len(images))
for step, start in enumerate(range(0, len(images), 64)):
    batch = order[start : start + 64]
    logits = model.forward(images[batch])
    loss, dlogits = cross_entropy(logits, labels[batch])
    model.backward(dlogits)  # sets model.grads
    optimizer.step(model)
    if step % 200 == 0:
        print(f"step {step:3}  loss {loss:.3f}")

predicted = model(data.test.images).argmax(axis=1)
print(f"test accuracy {(predicted == data.test.labels).mean():.2%}")
