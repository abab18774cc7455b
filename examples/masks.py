"""A class for each pixel, from images/ and masks/: `cnn train --data cells/`."""

import toy_data

import cnn

toy_data.images_and_masks("cells", 20)
toy_data.images_and_masks("new-cells", 1, size=(101, 45), seed=1)

model = cnn.train_on("cells", epochs=1)
(mask,) = model.predict("new-cells/images/0.png")  # at the file's size, in the masks' own values
print(f"a mask of {mask.shape}, of which {(mask == 255).mean():.0%} is shapes")
