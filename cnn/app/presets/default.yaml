# The network of the preset quick at twice the width, for three epochs, with shifts.
model:
  - Conv2d: {out_channels: 16, kernel_size: 5, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 32, kernel_size: 3, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Flatten
  - Linear: {out_features: 128, bias: false, init: torch}
  - BatchNorm1d
  - ReLU
  - Linear: {out_features: classes, init: torch}
loss: {CrossEntropyLoss: {label_smoothing: 0.1}}
optimizer: {AdamW: {lr: 0.01, betas: [0.8, 0.95], weight_decay: 0.01}}
schedule: {OneCycle: {rise: 0.15}}
augment: [Upstroke, {Shift: {pixels: 1}}]
epochs: 3
min_steps: 1000
batch_size: 64
validation: 0.08
