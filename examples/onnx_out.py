"""Train on MNIST, and serve the model with ONNX Runtime.

Needs: pip install ".[onnx]" onnxruntime.
"""

import json

import numpy as np
import onnxruntime

import cnn

data = cnn.load_dataset("mnist")
model = cnn.Sequential(
    cnn.Conv2d(1, 8, 3), cnn.ReLU(), cnn.MaxPool2d(2), cnn.Flatten(), cnn.Linear(None, 10), seed=0
)
cnn.Trainer(model, cnn.Adam(lr=0.005)).fit(data.train.images, data.train.labels)
cnn.onnx.export(model, "digits.onnx")

# From here on, nothing needs cnn.
session = onnxruntime.InferenceSession("digits.onnx")
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
(logits,) = session.run(["output"], {"input": data.test.images / np.float32(255)})
accuracy = np.mean(np.take(classes, logits.argmax(axis=1)) == data.test.labels)
print(f"test accuracy in ONNX Runtime: {accuracy:.2%}")
assert accuracy > 0.95
