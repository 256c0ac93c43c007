data:
  train: {type: numpy, inputs: inputs.npy, targets: targets.npy}
  eval: {split: 0.25}
model:
  type: Sequential
  layers:
    - {type: Linear, in_features: 3, out_features: 4, bias: false}
    - {type: BatchNorm1d, num_features: 4}
    - {type: Linear, in_features: 4, out_features: 2}
loss: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 0.05}
scheduler: {type: ReduceLROnPlateau, patience: 0, threshold: 0.9, factor: 0.5}
train: {epochs: 4, global_batch_size: 8, log_every: 2, tensorboard: false}
checkpoint: {every_steps: 4, keep: 9}
