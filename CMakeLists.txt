cmake_minimum_required(VERSION 4.4)
project(dtrain VERSION 0.2.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "dtrain needs GCC 16, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Set CXX to a newer one, or run scripts/build, which installs its own.")
endif()

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/scripts/cmake)

option(DTRAIN_ENGINE "Build the training engine, which needs LibTorch" ON)
option(DTRAIN_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(CMAKE_UNITY_BUILD "Compile a module's sources together, which halves the build" ON)
option(DTRAIN_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)

# The build folder is laid out like an install, so the launcher finds the engine the same way in both.
set(DTRAIN_BIN_DIR ${PROJECT_BINARY_DIR}/bin)
set(DTRAIN_LIBEXEC_DIR ${PROJECT_BINARY_DIR}/libexec/dtrain)

include(scripts/cmake/Modules.cmake)

find_package(Threads REQUIRED)
find_package(fmt 12.1 REQUIRED)
find_package(nlohmann_json 3.12 REQUIRED)

add_subdirectory(lib/common)
add_subdirectory(lib/launcher)
add_subdirectory(apps/dtrain)
if(DTRAIN_ENGINE)
  add_subdirectory(lib/engine)
  add_subdirectory(apps/dtrain-worker)
  if(DTRAIN_TESTS)
    add_subdirectory(apps/example-worker)
  endif()
  # The launcher compares this with the LibTorch that the engine would load.
  get_directory_property(DTRAIN_LIBTORCH_VERSION DIRECTORY lib/engine DEFINITION LibTorch_VERSION)
  file(GENERATE OUTPUT ${DTRAIN_LIBEXEC_DIR}/libtorch-version CONTENT "${DTRAIN_LIBTORCH_VERSION}\n")
endif()
include(scripts/cmake/Install.cmake)

if(DTRAIN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
