# Learns a column of a CSV file from the others. It needs pandas.
#   dtrain launch --nproc-per-node 2 configs/python/table.yaml
#   dtrain predict configs/python/table.yaml
model: {type: table.Network, numbers: 2, categories: 3, classes: 2}

data:
  train: {type: table.Table, file: parcels.csv, label: late, category: carrier}
  eval: {split: 0.2}

loss: {type: torch.nn.CrossEntropyLoss, label_smoothing: 0.05}
optimizer: {type: AdamW, lr: 1e-2}
train: {epochs: 20, global_batch_size: 16}
