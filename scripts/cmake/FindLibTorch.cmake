# Finds PyPI's, conda's or the plain archive's LibTorch on CMAKE_PREFIX_PATH, which may name a Python environment.
# Unlike its own TorchConfig.cmake, this needs no CUDA toolkit. DTRAIN_CUDA_HEADERS may list more of its headers.
#
# Gives LibTorch_VERSION, LibTorch_PREFIX, the target LibTorch::cpu and, if it was built for CUDA, LibTorch::cuda.

set(_libtorch_hints ${Torch_DIR})
cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST _libtorch_more)
foreach(_libtorch_prefix IN LISTS CMAKE_PREFIX_PATH _libtorch_more)
  file(GLOB _libtorch_packages ${_libtorch_prefix}/lib/python3.*/site-packages)
  list(APPEND _libtorch_hints ${_libtorch_prefix} ${_libtorch_packages})
endforeach()
find_file(LibTorch_VERSION_FILE TorchConfigVersion.cmake
  HINTS ${_libtorch_hints}
  PATHS ${CMAKE_SYSTEM_PREFIX_PATH}
  PATH_SUFFIXES Torch share/cmake/Torch torch/share/cmake/Torch
  NO_DEFAULT_PATH)
if(LibTorch_VERSION_FILE)
  block(PROPAGATE LibTorch_VERSION)
    include(${LibTorch_VERSION_FILE})
    set(LibTorch_VERSION ${PACKAGE_VERSION})
  endblock()
  file(REAL_PATH ${LibTorch_VERSION_FILE} LibTorch_PREFIX)
  string(REGEX REPLACE "/share/cmake/Torch/[^/]*$" "" LibTorch_PREFIX ${LibTorch_PREFIX})
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch REQUIRED_VARS LibTorch_PREFIX VERSION_VAR LibTorch_VERSION)
if(NOT LibTorch_FOUND OR TARGET LibTorch::cpu)
  return()
endif()

block()
  set(lib ${LibTorch_PREFIX}/lib)
  # PyPI's torch has copies of fmt's and oneDNN's headers beside its own, which would hide those that we link.
  set(include ${CMAKE_BINARY_DIR}/libtorch-include)
  file(MAKE_DIRECTORY ${include})
  foreach(folder ATen c10 caffe2 torch)
    file(CREATE_LINK ${LibTorch_PREFIX}/include/${folder} ${include}/${folder} SYMBOLIC)
  endforeach()
  add_library(LibTorch::cpu INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::cpu INTERFACE ${include} ${include}/torch/csrc/api/include)
  target_compile_definitions(LibTorch::cpu INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  target_link_libraries(LibTorch::cpu INTERFACE ${lib}/libtorch_cpu.so ${lib}/libc10.so)

  if(EXISTS ${lib}/libtorch_cuda.so)
    # The headers must be those that LibTorch was built with: NCCL's options change size between releases.
    file(GLOB headers ${LibTorch_PREFIX}/../nvidia/*/include)
    list(APPEND headers ${DTRAIN_CUDA_HEADERS})
    list(TRANSFORM headers APPEND /nv/target OUTPUT_VARIABLE patterns)
    file(GLOB rest "" ${patterns})
    if(NOT headers)
      find_package(CUDAToolkit REQUIRED)
      set(headers ${CUDAToolkit_INCLUDE_DIRS})
    elseif(NOT rest)
      message(FATAL_ERROR "The torch in ${LibTorch_PREFIX} came without some of CUDA's headers. "
                          "In its environment, run: pip install torch 'cuda-toolkit[cccl,crt]'")
    endif()
    add_library(LibTorch::cuda INTERFACE IMPORTED GLOBAL)
    target_include_directories(LibTorch::cuda INTERFACE ${headers})
    target_compile_definitions(LibTorch::cuda INTERFACE USE_C10D_NCCL)
    target_link_libraries(LibTorch::cuda INTERFACE ${lib}/libtorch_cuda.so ${lib}/libc10_cuda.so LibTorch::cpu)
  endif()
endblock()
