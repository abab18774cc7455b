# For rows, or arrays of (samples, channels, length). Dilation lets it see over 150 points at once.
signals: true
model:
  - Conv1d: {out_channels: 64, kernel_size: 9, padding: 4, bias: false, init: torch}
  - BatchNorm1d
  - ReLU
  - MaxPool1d: {kernel_size: 2, ceil_mode: true}
  - Conv1d: {out_channels: 64, kernel_size: 7, padding: 3, bias: false, init: torch}
  - BatchNorm1d
  - ReLU
  - Residual:
      body:
        - Conv1d: {out_channels: 64, kernel_size: 7, padding: 9, dilation: 3, bias: false, init: torch}
        - BatchNorm1d
        - ReLU
  - Residual:
      body:
        - Conv1d: {out_channels: 64, kernel_size: 7, padding: 27, dilation: 9, bias: false, init: torch}
        - BatchNorm1d
        - ReLU
  - AdaptiveAvgPool1d: {output_size: 1}
  - Flatten
  - Linear: {out_features: classes, init: torch}
loss: {CrossEntropyLoss: {label_smoothing: 0.1}}
optimizer: {AdamW: {lr: 0.003, weight_decay: 0.05}}
schedule: {OneCycle: {rise: 0.15}}
epochs: 15
min_steps: 1500
epoch_steps: 100
batch_size: 16
validation: 0.1
