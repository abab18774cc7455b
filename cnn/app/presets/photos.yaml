# From scratch; the default for small colour images. The global mean lets it take images of any size.
model:
  - Conv2d: {out_channels: 16, kernel_size: 3, padding: 1, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 32, kernel_size: 3, padding: 1, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 64, kernel_size: 3, padding: 1, bias: false, init: torch}
  - MaxPool2d: {kernel_size: 2}
  - BatchNorm2d
  - ReLU
  - Conv2d: {out_channels: 128, kernel_size: 3, padding: 1, bias: false, init: torch}
  - BatchNorm2d
  - ReLU
  - AdaptiveAvgPool2d: {output_size: 1}
  - Flatten
  - Linear: {out_features: classes, init: torch}
loss: {CrossEntropyLoss: {label_smoothing: 0.1}}
optimizer: {AdamW: {lr: 0.005, weight_decay: 0.05}}
schedule: {OneCycle: {rise: 0.15}}
augment: [{Crop: {scale: 0.8}}]
epochs: 20
min_steps: 1000
batch_size: 32
validation: 0.15
