dtrain_module(device SOURCES device.cpp gpu_runtime.cpp USES core PRIVATE ${CMAKE_DL_LIBS})

if(TARGET LibTorch::cuda)
  add_library(dtrain_cuda MODULE cuda.cpp)
  dtrain_compile_options(dtrain_cuda)
  # The optimiser would inline LibTorch's calls of CUDA's runtime, which only LibTorch knows where to find.
  target_compile_options(dtrain_cuda PRIVATE -O0)
  target_include_directories(dtrain_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(dtrain_cuda PRIVATE LibTorch::cuda)
  dtrain_use_headers(dtrain_cuda PRIVATE fmt::fmt)
  target_link_options(dtrain_cuda PRIVATE LINKER:--no-undefined)
  set_target_properties(dtrain_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${DTRAIN_LIBEXEC_DIR}/lib UNITY_BUILD OFF)
  target_link_options(dtrain_device INTERFACE
    LINKER:-rpath,$<BUILD_INTERFACE:${DTRAIN_LIBEXEC_DIR}>$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/libexec/dtrain>/lib)
endif()
