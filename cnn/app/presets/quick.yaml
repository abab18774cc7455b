# One epoch. Pooling comes before batch norm, which then has a quarter of the values to handle.
model:
  - Conv2d: {out_channels: 8, kernel_size: 5, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 16, kernel_size: 3, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Flatten
  - Linear: {out_features: 128, bias: false, init: torch}
  - BatchNorm1d
  - ReLU
  - Linear: {out_features: classes, init: torch}
loss: {CrossEntropyLoss: {label_smoothing: 0.1}}
optimizer: {AdamW: {lr: 0.02, betas: [0.8, 0.95], weight_decay: 0.01}}
schedule: {OneCycle: {rise: 0.15}}
epochs: 1
min_steps: 400
batch_size: 128
validation: 0.08
