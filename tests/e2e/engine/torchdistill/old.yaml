datasets:
  cifar10:
    name: &name 'cifar10'
    type: 'CIFAR10'
    root: &root !join ['./data/', *name]
    splits:
      whole:
        dataset_id: 'whole'
        params: {root: *root, train: True, download: False}
        random_split:
          lengths: [0.65, 0.35]
          generator_seed: 42
          sub_splits:
            - dataset_id: &part_train !join [*name, '/train']
              transform_params: &transform
                - type: 'ToTensor'
                  params:
                - type: 'Normalize'
                  params: {mean: [0.49, 0.48, 0.45], std: [0.25, 0.24, 0.26]}
            - dataset_id: &part_val !join [*name, '/val']
              transform_params: *transform
      test:
        dataset_id: &test !join [*name, '/test']
        params: {root: *root, train: False, transform_params: *transform}

models:
  teacher_model:
    name: &teacher 'resnet32'
    params: {num_classes: 10, pretrained: False}
    ckpt: !join ['./ckpt/', *teacher, '.pt']
  student_model:
    name: 'resnet20'
    params: {num_classes: 10, pretrained: False}
    ckpt: './ckpt/resnet20.pt'

_loader: &loader {dataset_id: *part_train, random_sample: False, batch_size: 16, num_workers: 0, cache_output: }
_val_loader: &val_loader {dataset_id: *part_val, random_sample: False, batch_size: 8, num_workers: 0}

test:
  test_data_loader: {dataset_id: *test, random_sample: False, batch_size: 1, num_workers: 0}

