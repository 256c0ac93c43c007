dtrain_module(models
  SOURCES batch_norm.cpp catalogue.cpp layers.cpp model.cpp resnet.cpp vision_transformer.cpp
  USES config kernels)
