# Another threading runtime beside LibTorch's OpenMP would fight it for the cores.
if(TARGET DNNL::dnnl AND DNNL_CPU_THREADING_RUNTIME STREQUAL OMP)
  dtrain_module(kernels SOURCES blas.cpp onednn.cpp overrides.cpp primitive.cpp winograd.cpp
    USES core PRIVATE DNNL::dnnl)
else()
  dtrain_module(kernels SOURCES no_onednn.cpp USES core)
endif()
