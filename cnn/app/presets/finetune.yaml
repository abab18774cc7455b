# The default for large images. It does not flip, since left and right may be what matters.
init: mobilenetv3_large_100
freeze: 0.4  # the first layers cost the most, on their large maps, and change the least
freeze_statistics: true
precision: auto
loss: {CrossEntropyLoss: {label_smoothing: 0.1}}
optimizer: {AdamW: {lr: 0.0007, weight_decay: 0.01}}
schedule: {OneCycle: {rise: 0.3}}
augment: [{Crop: {scale: 0.75, aspect: 1.2}}]
epochs: 2
min_steps: 450
batch_size: 16
validation: 0.1
