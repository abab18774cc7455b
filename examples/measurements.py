"""A number for each image, in a table: `cnn train --data measured/ --target width`."""

import toy_data

import cnn

toy_data.table_of_sizes("measured", 400)

model = cnn.train_on("measured", target="width", epochs=8)
print(f"0.png is {model.predict('measured/0.png').item():.1f} mm wide")
