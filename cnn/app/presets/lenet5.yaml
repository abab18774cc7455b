# LeNet-5's shape, with ReLU and max-pooling.
model:
  - Conv2d: {out_channels: 6, kernel_size: 5, padding: 2}
  - ReLU
  - MaxPool2d: {kernel_size: 2}
  - Conv2d: {out_channels: 16, kernel_size: 5}
  - ReLU
  - MaxPool2d: {kernel_size: 2}
  - Flatten
  - Linear: {out_features: 120}
  - ReLU
  - Linear: {out_features: 84}
  - ReLU
  - Linear: {out_features: classes}
optimizer: {SGD: {lr: 0.01, momentum: 0.9, weight_decay: 1e-4}}
schedule: {Cosine: {final_lr: 1e-4}}
augment: [{Shift: {pixels: 2}}]
epochs: 10
min_steps: 1000
batch_size: 64
