# No convolutions: the baseline that they are measured against.
model:
  - Flatten
  - Linear: {out_features: 256}
  - ReLU
  - Linear: {out_features: 128}
  - ReLU
  - Linear: {out_features: classes}
optimizer: {SGD: {lr: 0.01, momentum: 0.9, weight_decay: 1e-4}}
schedule: {Cosine: {final_lr: 1e-4}}
epochs: 10
min_steps: 1000
batch_size: 64
