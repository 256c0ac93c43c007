train:
  log_freq: 100
  num_epochs: 3
  train_data_loader: *loader
  val_data_loader: *val_loader
  teacher: {forward_proc: 'forward_batch_only', sequential: [], wrapper: 'DataParallel', requires_grad: False}
  student: {forward_proc: 'forward_batch_only', adaptations: , requires_grad: True, frozen_modules: []}
  optimizer:
    key: 'SGD'
    kwargs: {lr: 0.01, momentum: 0.9, weight_decay: 0.0001}
  scheduler:
    key: 'MultiStepLR'
    kwargs: {milestones: [1], gamma: 0.5}
  criterion:
    key: 'WeightedSumLoss'
    kwargs:
      sub_terms:
        kd:
          criterion:
            key: 'KDLoss'
            kwargs:
              student_module_path: '.'
              student_module_io: 'output'
              teacher_module_path: '.'
              teacher_module_io: 'output'
              temperature: 4.0
              alpha: 0.9
              reduction: 'batchmean'
          weight: 1.0
