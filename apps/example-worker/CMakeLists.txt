# Copy this folder to start a worker of your own. By itself, it builds against an installed dtrain.
cmake_minimum_required(VERSION 4.4)
project(example-worker LANGUAGES CXX)

add_executable(example-worker main.cpp)
if(PROJECT_IS_TOP_LEVEL)
  find_package(dtrain REQUIRED)
else()
  dtrain_compile_options(example-worker)
  dtrain_uses_torch(example-worker)
endif()
target_compile_features(example-worker PRIVATE cxx_std_23)
target_link_libraries(example-worker PRIVATE dtrain::engine)
