data: photos
image_size: 8
model:
  - Conv2d: {out_channels: 2, kernel_size: 3, stride: 2}
  - BatchNorm2d
  - ReLU
  - Flatten
  - Dropout: {p: 0.1}
  - Linear: {out_features: classes}
loss: CrossEntropyLoss
optimizer: {AdamW: {lr: 0.01}}
schedule: OneCycle
augment: [Flip, {Shift: {pixels: 1}}]
epochs: 4
batch_size: 4
validation: 0.25
seed: 0
