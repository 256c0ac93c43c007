train:
  num_epochs: 3
  train_data_loader: *loader
  val_data_loader: *val_loader
  teacher:
    forward_proc: 'forward_batch_only'
    forward_hook: &hooks {input: [], output: ['layer2', 'layer3']}
    requires_grad: False
  student: {forward_proc: 'forward_batch_only', forward_hook: *hooks}
  optimizer:
    key: 'SGD'
    kwargs: {lr: 0.01, momentum: 0.9}
    max_grad_norm: 2.0
  criterion:
    key: 'WeightedSumLoss'
    kwargs:
      sub_terms:
        ce:
          criterion: {key: 'CrossEntropyLoss', kwargs: {reduction: 'mean'}}
          criterion_wrapper:
            key: 'SimpleLossWrapper'
            kwargs:
              input: {is_from_teacher: False, module_path: '.', io: 'output'}
              target: {uses_label: True}
          weight: 1.0
        at:
          criterion:
            key: 'ATLoss'
            kwargs:
              at_pairs:
                pair1: {teacher: &second {io: 'output', path: 'layer2'}, student: *second, weight: 1}
                pair2: {teacher: &third {io: 'output', path: 'layer3'}, student: *third, weight: 3}
              mode: 'code'
          weight: 1000.0
