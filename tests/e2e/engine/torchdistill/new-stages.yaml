train:
  stage1:
    num_epochs: 1
    train_data_loader: *loader
    val_data_loader: *val_loader
    teacher:
      forward_proc: 'forward_batch_only'
      sequential: &start ['conv1', 'bn1', 'relu', 'layer1', 'layer2']
      forward_hook: &hooks {output: ['layer2']}
      requires_grad: False
    student: {forward_proc: 'forward_batch_only', sequential: *start, forward_hook: *hooks}
    optimizer: {key: 'SGD', kwargs: {lr: 0.000001, momentum: 0.9, weight_decay: 100}}
    criterion:
      key: 'WeightedSumLoss'
      kwargs:
        sub_terms:
          hint:
            criterion: {key: 'MSELoss', kwargs: {reduction: 'sum'}}
            criterion_wrapper:
              key: 'SimpleLossWrapper'
              kwargs:
                input: {is_from_teacher: False, module_path: 'layer2', io: 'output'}
                target: {is_from_teacher: True, module_path: 'layer2', io: 'output'}
            weight: 0.5
  stage2:
    num_epochs: 2
    teacher: {forward_proc: 'forward_batch_only', forward_hook: &pooled {input: ['fc']}, requires_grad: False}
    student: {forward_proc: 'forward_batch_only', forward_hook: *pooled, frozen_modules: ['conv1', 'layer1']}
    optimizer: {key: 'SGD', kwargs: {lr: 0.02}}
    scheduler: {key: 'StepLR', kwargs: {step_size: 2, gamma: 0.5}, scheduling_step: 1}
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
                temperature: 2.0
                alpha: 0
            weight: 1.0
          pkt:
            criterion:
              key: 'PKTLoss'
              kwargs:
                student_module_path: 'fc'
                student_module_io: 'input'
                teacher_module_path: 'fc'
                teacher_module_io: 'input'
            weight: 30000.0
