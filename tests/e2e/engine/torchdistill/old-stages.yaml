train:
  stage1:
    num_epochs: 1
    train_data_loader: *loader
    val_data_loader: *val_loader
    teacher:
      forward_hook: &hooks {output: ['layer2']}
      requires_grad: False
    student: {forward_hook: *hooks, frozen_modules: ['layer3', 'fc']}
    optimizer: {type: 'Adam', params: {lr: 0.0001}}
    criterion:
      type: 'GeneralizedCustomLoss'
      org_term: {factor: 0.0}
      sub_terms:
        hint:
          criterion: {type: 'MSELoss', params: {reduction: 'mean'}}
          params:
            input: {is_from_teacher: False, module_path: 'layer2', io: 'output'}
            target: {is_from_teacher: True, module_path: 'layer2', io: 'output'}
          factor: 0.5
  stage2:
    num_epochs: 2
    teacher: {requires_grad: False}
    student: {requires_grad: True}
    optimizer:
      type: 'SGD'
      params: {lr: 0.01, weight_decay: 0.01}
      module_wise_params:
        - {module: 'layer3', params: {}}
        - {module: 'fc', params: {lr: 0.1}}
    criterion:
      type: 'GeneralizedCustomLoss'
      org_term:
        criterion: {type: 'KDLoss', params: {temperature: 2.0, alpha: 0.5}}
        factor: 1.0
