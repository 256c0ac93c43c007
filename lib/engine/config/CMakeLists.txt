dtrain_module(config
  SOURCES document.cpp identity.cpp interpreter.cpp job_file.cpp options.cpp patterns.cpp
  USES common
  PRIVATE yaml-cpp::yaml-cpp)
