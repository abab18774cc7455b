"""Several labels for each image, in the columns of a table: `cnn train --data labelled/`."""

import toy_data

import cnn

toy_data.table_of_labels("labelled", 600)

model = cnn.train_on("labelled", epochs=8)
for path in "labelled/0.png", "labelled/1.png":
    (present,) = model.predict(path)
    print(path, [name for name, is_on in zip(model.classes, present, strict=True) if is_on])
