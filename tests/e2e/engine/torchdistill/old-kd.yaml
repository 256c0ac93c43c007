train:
  log_freq: 100
  num_epochs: 3
  train_data_loader: *loader
  val_data_loader: *val_loader
  teacher: {sequential: [], wrapper: 'DataParallel', requires_grad: False}
  student: {adaptations: , sequential: [], requires_grad: True, frozen_modules: []}
  optimizer:
    type: 'sgd'
    params: {lr: 0.01, momentum: 0.9, weight_decay: 0.0001}
  scheduler:
    type: 'MultiStepLR'
    params: {milestones: [1], gamma: 0.5}
  criterion:
    type: 'GeneralizedCustomLoss'
    org_term:
      criterion:
        type: 'KDLoss'
        params: {temperature: 4.0, alpha: 0.9, reduction: 'batchmean'}
      factor: 1.0
    sub_terms:
