"""Photos in a folder for each class: `cnn train --data photos/`.

It fine-tunes a pretrained network, and downloads its 22 MB the first time.
"""

import toy_data

import cnn

toy_data.class_folders("photos", 45)
toy_data.class_folders("new-photos", 12, seed=1)

model = cnn.train_on("photos", epochs=2)  # leave epochs out for real photos
print(model.predict("new-photos/triangle"))
model.save("photos.safetensors")
