find_package(LibTorch 2.11 REQUIRED)
set_property(GLOBAL PROPERTY DTRAIN_LIBTORCH_PREFIX ${LibTorch_PREFIX})
find_package(Boost 1.91 CONFIG REQUIRED)
find_package(cpptrace REQUIRED)
find_package(libjpeg-turbo 3 CONFIG REQUIRED)
find_package(PNG REQUIRED)
find_package(yaml-cpp 0.8 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(dnnl CONFIG QUIET)  # Optional: without it, the CPU runs LibTorch's own kernels.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# dtrain_uses_torch(<target>): LibTorch's headers take ten seconds to parse, so targets share one precompiled
# copy. The LibTorch that was found goes first, in case another lies beside the other dependencies.
function(dtrain_uses_torch target)
  get_property(prefix GLOBAL PROPERTY DTRAIN_LIBTORCH_PREFIX)
  set(rpath "")
  target_include_directories(${target} SYSTEM BEFORE PRIVATE $<TARGET_PROPERTY:LibTorch::cpu,INTERFACE_INCLUDE_DIRECTORIES>)
  foreach(folder IN LISTS prefix CMAKE_PREFIX_PATH)
    string(APPEND rpath ",-rpath,${folder}/lib")
  endforeach()
  target_link_options(${target} BEFORE PRIVATE -Wl${rpath})
  target_compile_options(${target} PRIVATE $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-fPIC>)  # As the header.
  if(NOT target STREQUAL dtrain_torch_headers)
    target_precompile_headers(${target} REUSE_FROM dtrain_torch_headers)
  endif()
endfunction()

add_library(dtrain_torch_headers OBJECT torch_headers.cpp)
dtrain_compile_options(dtrain_torch_headers)
dtrain_uses_torch(dtrain_torch_headers)
target_link_libraries(dtrain_torch_headers PRIVATE LibTorch::cpu dtrain::common)
target_precompile_headers(dtrain_torch_headers PRIVATE
  <ATen/ATen.h> <torch/nn/module.h> <torch/csrc/autograd/custom_function.h> <fmt/ranges.h> <filesystem> <future>)

add_subdirectory(config)
add_subdirectory(torchdistill)
foreach(module core device kernels collectives data models losses parallel optim checkpoint logs train inference worker)
  add_subdirectory(${module})
  dtrain_uses_torch(dtrain_${module})
endforeach()
add_subdirectory(python)
