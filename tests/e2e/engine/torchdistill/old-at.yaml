train:
  num_epochs: 3
  train_data_loader: *loader
  val_data_loader: *val_loader
  teacher:
    forward_hook: &hooks {input: [], output: ['layer2', 'layer3']}
    requires_grad: False
  student: {forward_hook: *hooks}
  optimizer:
    type: 'SGD'
    params: {lr: 0.01, momentum: 0.9}
    max_grad_norm: 2.0
  criterion:
    type: 'GeneralizedCustomLoss'
    org_term:
      criterion: {type: 'CrossEntropyLoss', params: {reduction: 'mean'}}
      factor: 1.0
    sub_terms:
      at:
        criterion:
          type: 'ATLoss'
          params:
            at_pairs:
              pair1: {teacher: &second {io: 'output', path: 'layer2'}, student: *second, factor: 1}
              pair2: {teacher: &third {io: 'output', path: 'layer3'}, student: *third, factor: 3}
            mode: 'paper'
        factor: 2.0
