data: shapes.npz
model:
  - Normalize: {mean: 0.2, std: 0.5}
  - Conv2d: {out_channels: 4, kernel_size: 3, padding: same}
  - Residual: {body: [{Conv2d: {out_channels: 4, kernel_size: 3, padding: 1, groups: 4}}, BatchNorm2d]}
  - ReLU
  - MaxPool2d: {kernel_size: 2}
  - Flatten
  - Dropout: {p: 0.1}
  - Linear: {out_features: classes}
loss: CrossEntropyLoss
optimizer: {AdamW: {lr: 0.01}}
schedule: Cosine
augment: [{Shift: {pixels: 1}}]
epochs: 2
batch_size: 8
validation: 0.1
seed: 0
