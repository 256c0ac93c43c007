# A timm model on a folder of images, with torchvision's transforms. It needs both. To fine-tune, add
# model.pretrained=true, which downloads the weights.
#   dtrain launch --nproc-per-node 2 configs/python/timm.yaml
model: {type: timm.create_model, model_name: resnet10t, num_classes: 10}

data:
  train:
    type: torchvision.datasets.ImageFolder
    root: ../data/fashion-mnist/pictures
    transforms:
      - {type: torchvision.transforms.RandomResizedCrop, size: 64, scale: [0.7, 1]}
      - {type: torchvision.transforms.ToTensor}
  eval:
    split: 0.2
    transforms:
      - {type: torchvision.transforms.Resize, size: [64, 64]}
      - {type: torchvision.transforms.ToTensor}

loss: {type: CrossEntropyLoss}
optimizer: {type: AdamW, lr: 1e-3}
train: {epochs: 12, global_batch_size: 12}
