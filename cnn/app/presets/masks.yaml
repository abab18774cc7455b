# The default where each pixel has a target. It trains on windows, and predicts at any size.
model:
  - UNet: {out_channels: classes, channels: [16, 32, 64, 128]}
precision: auto
optimizer: {AdamW: {lr: 0.005, betas: [0.9, 0.99], weight_decay: 0.05}}
schedule: {OneCycle: {rise: 0.1}}
augment: [{RandomCrop: {size: 128}}]
epochs: 4
min_steps: 800
epoch_steps: 80
batch_size: 4
validation: 0.1
