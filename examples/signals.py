"""Rows of a label and a signal: `cnn train --data waves_train.csv --preset signals`."""

import toy_data

import cnn

toy_data.waves("waves_train.csv", 60)
toy_data.waves("waves_test.csv", 40, seed=1)

model = cnn.train_on("waves_train.csv", preset="signals", epochs=1)
print(model.predict("waves_test.csv"))
