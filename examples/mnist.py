"""Train a small network on MNIST, test it, save it and load it again."""

import cnn

data = cnn.load_dataset("mnist")
model = cnn.Sequential(
    cnn.Conv2d(1, 8, 3, padding=1),
    cnn.ReLU(),
    cnn.MaxPool2d(2),
    cnn.Flatten(),
    cnn.Linear(None, 10),  # None: the input size is worked out
    input_shape=(1, 28, 28),
    seed=42,
)
print(model.summary())

trainer = cnn.Trainer(model, cnn.SGD(lr=0.05, momentum=0.9))
trainer.fit(data.train.images, data.train.labels, epochs=2, validation=0.1, schedule=cnn.Cosine())
model.save("digits.safetensors")

predicted = cnn.load("digits.safetensors").predict(data.test.images)
print(f"test accuracy {(predicted == data.test.labels).mean():.2%}")
