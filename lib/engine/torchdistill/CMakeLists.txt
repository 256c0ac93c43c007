dtrain_module(torchdistill SOURCES data.cpp import.cpp losses.cpp models.cpp source.cpp training.cpp
  USES config
  PRIVATE yaml-cpp::yaml-cpp)
