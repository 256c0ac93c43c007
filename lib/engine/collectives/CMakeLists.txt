dtrain_module(collectives
  SOURCES gloo.cpp group.cpp nodes.cpp placement.cpp segment.cpp shared_memory.cpp
  USES config device)
target_compile_definitions(dtrain_collectives PRIVATE USE_DISTRIBUTED USE_C10D_GLOO)
set_source_files_properties(placement.cpp segment.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT stand-ins/gloo/${header} CONTENT "#include \"gloo_declarations.hpp\"\n")
endforeach()
target_include_directories(dtrain_collectives PRIVATE . ${CMAKE_CURRENT_BINARY_DIR}/stand-ins)

if(TARGET torch_cuda)
  target_sources(dtrain_collectives PRIVATE nccl.cpp)
  set_source_files_properties(nccl.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # The linter needs its own command.
  target_compile_definitions(dtrain_collectives PRIVATE USE_C10D_NCCL)
else()
  target_sources(dtrain_collectives PRIVATE no_nccl.cpp)
endif()
