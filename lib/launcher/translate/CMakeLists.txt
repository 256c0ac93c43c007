dtrain_embed(${CMAKE_CURRENT_BINARY_DIR}/ask_accelerate.inc ${CMAKE_CURRENT_SOURCE_DIR} ask_accelerate.py)

dtrain_module(translate
  SOURCES accelerate.cpp deepspeed.cpp translate.cpp
  USES cluster)
target_include_directories(dtrain_translate PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
