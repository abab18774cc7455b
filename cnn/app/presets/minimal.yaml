# The smallest network that is still convolutional.
model:
  - Conv2d: {out_channels: 8, kernel_size: 3}
  - ReLU
  - MaxPool2d: {kernel_size: 2}
  - Flatten
  - Linear: {out_features: classes}
optimizer: {SGD: {lr: 0.01, momentum: 0.9, weight_decay: 1e-4}}
epochs: 5
min_steps: 1000
batch_size: 64
