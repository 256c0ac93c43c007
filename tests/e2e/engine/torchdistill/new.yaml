datasets:
  &part_train cifar10/train: !access_by_index_or_key
    data: &parts !import_call
      key: 'torchdistill.datasets.util.split_dataset'
      init:
        kwargs:
          dataset: !import_call
            _name: &name 'cifar10'
            _root: &root !join ['./data/', *name]
            key: &cifar 'torchvision.datasets.CIFAR10'
            init:
              kwargs: {root: *root, train: True, download: False}
          lengths: [0.65, 0.35]
          generator_seed: 42
          sub_splits_configs:
            - transform: &transform !import_call
                key: 'torchvision.transforms.Compose'
                init:
                  kwargs:
                    transforms:
                      - !import_call
                        key: 'torchvision.transforms.ToTensor'
                        init:
                      - !import_call
                        key: 'torchvision.transforms.Normalize'
                        init:
                          kwargs: {mean: [0.49, 0.48, 0.45], std: [0.25, 0.24, 0.26]}
            - transform: *transform
    index_or_key: 0
  &part_val cifar10/val: !access_by_index_or_key
    data: *parts
    index_or_key: 1
  &test cifar10/test: !import_call
    key: *cifar
    init:
      kwargs: {root: *root, train: False, transform: *transform}

models:
  teacher_model:
    key: &teacher 'resnet32'
    kwargs: {num_classes: 10, pretrained: False}
    src_ckpt: !join ['./ckpt/', *teacher, '.pt']
  student_model:
    key: 'resnet20'
    kwargs: {num_classes: 10, pretrained: False}
    src_ckpt: './ckpt/resnet20.pt'
    dst_ckpt: './ckpt/student.pt'

_loader: &loader
  dataset_id: *part_train
  sampler:
    class_or_func: &in_order !import_get
      key: 'torch.utils.data.SequentialSampler'
    kwargs:
  kwargs: {batch_size: 16, num_workers: 0, drop_last: False}
  cache_output:
_val_loader: &val_loader
  dataset_id: *part_val
  sampler: {class_or_func: *in_order}
  kwargs: {batch_size: 8}

test:
  test_data_loader:
    dataset_id: *test
    sampler: {class_or_func: *in_order}
    kwargs: {batch_size: 1}

