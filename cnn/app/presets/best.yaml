# For MNIST. On its images the wide convolutions give maps of 12 and 4, which suit Winograd.
model:
  - Conv2d: {out_channels: 32, kernel_size: 5, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 64, kernel_size: 3, padding: 1, bias: false, init: torch}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 64, kernel_size: 3, padding: 1, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 128, kernel_size: 3, bias: false, init: torch}
  - BatchNorm2d
  - ReLU
  - Flatten
  - Dropout: {p: 0.2}
  - Linear: {out_features: 128, bias: false, init: torch}
  - BatchNorm1d
  - ReLU
  - Linear: {out_features: classes, init: torch}
loss: {CrossEntropyLoss: {label_smoothing: 0.1}}
optimizer: {AdamW: {lr: 0.006, betas: [0.9, 0.99], weight_decay: 0.1}}
schedule: {OneCycle: {rise: 0.2}}
augment: [{Affine: {degrees: 10, scale: 0.1, shear: 8, pixels: 1.5}}]
epochs: 17
min_steps: 1000
batch_size: 128
validation: 0  # at a few mistakes in a thousand, a held-out share would pick an epoch by chance
