"""Rows of a label and a signal: `cnn train --data waves/ --preset signals`."""

import toy_data

import cnn

toy_data.waves("waves/train.csv", 60)
toy_data.waves("waves/test.csv", 40, seed=1)

model = cnn.train_on("waves", preset="signals", epochs=1)
print(model.predict("waves/test.csv"))
