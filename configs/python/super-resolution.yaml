# Super-resolution with a perceptual loss: a trained classifier should see the same in the output as in the target.
#   dtrain launch --nproc-per-node 2 configs/python/super-resolution.yaml
model: {type: upscaler.Upscaler, width: 16, depth: 2}

data:
  train:
    type: paired_folders
    inputs: ../data/fashion-mnist/sheets/small
    targets: ../data/fashion-mnist/sheets/large
    channels: 1
    transforms: [{type: RandomCrop, size: 14}]
  eval:
    split: 0.2
    transforms: [{type: CenterCrop, size: 14}]

teacher:
  type: Sequential
  weights: ../data/teacher.safetensors
  layers:
    - {type: Conv2d, in_channels: 1, out_channels: 32, kernel_size: 3, padding: 1}
    - {type: MaxPool2d, kernel_size: 2}
    - {type: BatchNorm2d, num_features: 32}
    - {type: ReLU}
    - {type: Conv2d, in_channels: 32, out_channels: 48, kernel_size: 3, padding: 1}
    - {type: BatchNorm2d, num_features: 48}
    - {type: ReLU}
    - {type: MaxPool2d, kernel_size: 2}
    - {type: Conv2d, in_channels: 48, out_channels: 48, kernel_size: 3, padding: 1}
    - {type: BatchNorm2d, num_features: 48}
    - {type: ReLU}
    - {type: Flatten}
    - {type: Dropout, p: 0.3}
    - {type: Linear, in_features: 2352, out_features: 10}

loss:
  - {type: L1Loss}
  - {type: MSELoss, input: teacher(model).6, target: teacher(labels).6, factor: 0.1}
optimizer: {type: Adam, lr: 3e-3}
train: {epochs: 40, global_batch_size: 4, log_every: 40}
