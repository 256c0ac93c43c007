data:
  train: {type: numpy, inputs: ../1/inputs.npy, targets: ../1/targets.npy}
  classes: [no, yes]
  eval: {split: 0.25}
model:
  type: Sequential
  layers:
    - {type: Linear, in_features: 3, out_features: 4, bias: false}
    - {type: Tanh}
    - {type: Linear, in_features: 4, out_features: 2}
loss: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 0.05}
scheduler: {type: ReduceLROnPlateau, patience: 0, threshold: 0.9, factor: 0.5}
train: {steps: 11, eval_every: 2, global_batch_size: 8, log_every: 2, tensorboard: false}
parallel: {shard: parameters}
checkpoint: {every_steps: 4, keep: 9}
