# For Fashion-MNIST. On its images the wide convolutions give maps of 12 and 4, which suit Winograd.
data: fashion-mnist
model:
  - Conv2d: {out_channels: 32, kernel_size: 3, padding: 1, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 48, kernel_size: 3, bias: false, init: torch}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 48, kernel_size: 3, padding: 1, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 96, kernel_size: 3, bias: false, init: torch}
  - BatchNorm2d
  - ReLU
  - Flatten
  - Linear: {out_features: 128, bias: false, init: torch}
  - BatchNorm1d
  - ReLU
  - Linear: {out_features: classes, init: torch}
loss: {CrossEntropyLoss: {label_smoothing: 0.1}}
optimizer: {AdamW: {lr: 0.012, betas: [0.9, 0.99], weight_decay: 0.08}}
schedule: {OneCycle: {rise: 0.1}}
augment: [Flip, {Shift: {pixels: 1}}]
epochs: 19
min_steps: 1000
batch_size: 256
validation: 0  # the rate falls to zero, so the last epoch is the one to keep
precision: auto
