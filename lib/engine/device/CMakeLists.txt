dtrain_module(device SOURCES device.cpp USES core PRIVATE ${CMAKE_DL_LIBS})

if(TARGET torch_cuda)
  target_sources(dtrain_device PRIVATE cuda.cpp)
  set_source_files_properties(cuda.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # The linter needs its own command.
else()
  target_sources(dtrain_device PRIVATE no_cuda.cpp)
endif()
