data:
  root: ../../../../configs/data/fashion-mnist
  train: {type: image_folder, root: pictures, channels: 1, transforms: [{type: Resize, size: 2}]}
model: {type: Sequential, layers: [{type: Flatten}, {type: Linear, in_features: 4, out_features: 10}]}
loss: {type: CrossEntropyLoss}
optimizer: {type: SGD, lr: 0.1}
train: {epochs: 4, global_batch_size: 50, log_every: 2, tensorboard: false}
checkpoint: {every_steps: 4, keep: 9}
