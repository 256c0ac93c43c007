dtrain_module(device SOURCES device.cpp USES core PRIVATE ${CMAKE_DL_LIBS})

if(TARGET torch_cuda)
  target_sources(dtrain_device PRIVATE cuda.cpp)
else()
  target_sources(dtrain_device PRIVATE no_cuda.cpp)
endif()
