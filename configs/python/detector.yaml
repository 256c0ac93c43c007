# A detector whose images each have another number of boxes.
#   dtrain launch --nproc-per-node 2 configs/python/detector.yaml
#   dtrain predict configs/python/detector.yaml
model: {type: detector.Detector}

data:
  train: {type: detector.Squares, count: 256, seed: 0, collate: detector.collate}
  eval: {type: detector.Squares, count: 16, seed: 1}

# There is no loss, since the model returns its own.
optimizer: {type: AdamW, lr: 1e-2}
train: {epochs: 15, global_batch_size: 16}
