"""Wrote the files beside it, with Keras 3.16, TensorFlow 2.22 and tf2onnx 1.17.

They are kept because TensorFlow is too large to install for the tests. Each has its input and
Keras's own output in `answers.npz`.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers


def applied(x, *chain):
    for layer in chain:
        x = layer(x)
    return x


def digits(x):
    return applied(
        x,
        *(layers.Conv2D(4, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()),
        *(layers.Dropout(0.5), layers.Dense(3, activation="softmax")),
    )


def mobile(x):
    x = applied(
        x,
        *(layers.Rescaling(2, -1), layers.Conv2D(8, 3, 2, "same", use_bias=False)),
        *(layers.BatchNormalization(), layers.ReLU(6), layers.ZeroPadding2D(((0, 1), (0, 1)))),
        *(layers.DepthwiseConv2D(3, 2), layers.BatchNormalization(), layers.Activation("swish")),
    )
    x *= applied(
        x,
        *(layers.GlobalAveragePooling2D(), layers.Reshape((1, 1, 8))),
        *(layers.Conv2D(4, 1, activation="hard_silu"), layers.Conv2D(8, 1, activation="sigmoid")),
    )
    x += applied(
        x,
        *(layers.DepthwiseConv2D(3, padding="same"), layers.LayerNormalization()),
        *(layers.Dense(12, activation="gelu"), layers.Dense(8)),
    )
    x = applied(
        x,
        layers.SeparableConv2D(6, 3, padding="same", activation="elu"),
        *(layers.MaxPooling2D(3, 2, "same"), layers.AveragePooling2D(2, 1, "same")),
    )
    pools = [layers.GlobalAveragePooling2D()(x), layers.GlobalMaxPooling2D()(x)]
    return applied(pools, layers.Concatenate(), layers.Dense(5), layers.LeakyReLU())


def unet(x):
    fine = layers.Conv2D(4, 3, padding="same", activation="relu")(x)
    middle = applied(fine, layers.MaxPooling2D(), layers.Conv2D(4, 3, padding="same"))
    coarse = applied(
        middle,
        *(layers.MaxPooling2D(), layers.Conv2D(4, 3, padding="same", dilation_rate=2)),
        *(layers.GroupNormalization(2), layers.Conv2DTranspose(4, 3, 2, "same")),
    )
    x = layers.Concatenate()([coarse, middle])
    larger = [layers.UpSampling2D(interpolation=mode)(x) for mode in ("nearest", "bilinear")]
    return applied(
        [*larger, fine],
        *(layers.Concatenate(), layers.PReLU(shared_axes=[1, 2]), layers.Cropping2D(1)),
        layers.Conv2D(3, 1, activation="softmax"),
    )


def audio(x):
    return applied(
        x,
        *(layers.Conv1D(6, 5, 2, "same", activation="relu"), layers.BatchNormalization()),
        *(layers.MaxPooling1D(2), layers.Conv1D(6, 3, padding="causal", dilation_rate=2)),
        *(layers.AveragePooling1D(2), layers.GlobalAveragePooling1D(), layers.Dense(3)),
    )


# The network, the shape that it declares, and that of its input.
FILES = {
    "digits": (digits, (12, 12, 1), (12, 12, 1)),
    "mobile": (mobile, (None, None, 3), (21, 26, 3)),
    "unet": (unet, (12, 8, 3), (12, 8, 3)),
    "unet_free": (unet, (None, None, 3), (12, 8, 3)),
    "audio": (audio, (None, 2), (45, 2)),
}

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    rng, answers, folder = np.random.default_rng(0), {}, Path(__file__).parent
    for name, (network, declared, shape) in FILES.items():
        model = keras.Model(inputs := keras.Input(declared), network(inputs))
        model.set_weights([w + rng.uniform(0, 0.1, w.shape) for w in model.get_weights()])
        answers[f"{name}_x"] = x = rng.random((2, *shape), np.float32)
        answers[f"{name}_y"] = model(x).numpy()
        model.export(folder / f"{name}.onnx", format="onnx", verbose=False)
    np.savez(folder / "answers.npz", **answers)
