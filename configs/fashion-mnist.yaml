# A small convolutional classifier, on the slice of Fashion-MNIST that ships with dtrain.
#   dtrain launch --nproc-per-node 2 configs/fashion-mnist.yaml
data:
  classes: [t-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle-boot]
  root: data/fashion-mnist
  train:
    type: idx
    images: train-images-idx3-ubyte.gz
    labels: train-labels-idx1-ubyte.gz
  eval:
    type: idx
    images: t10k-images-idx3-ubyte.gz
    labels: t10k-labels-idx1-ubyte.gz

model:
  type: Sequential
  layers:
    - {type: Conv2d, in_channels: 1, out_channels: 32, kernel_size: 3, padding: 1}
    - {type: ReLU}
    - {type: MaxPool2d, kernel_size: 2}
    - {type: Conv2d, in_channels: 32, out_channels: 64, kernel_size: 3, padding: 1}
    - {type: ReLU}
    - {type: MaxPool2d, kernel_size: 2}
    - {type: Flatten}
    - {type: Linear, in_features: 3136, out_features: 10}

loss: {type: CrossEntropyLoss}
optimizer: {type: AdamW}
scheduler: {type: OneCycleLR, max_lr: 0.01}
train: {epochs: 6, global_batch_size: 64}
