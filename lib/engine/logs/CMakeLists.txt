dtrain_module(logs
  SOURCES console.cpp metrics_log.cpp row.cpp tensorboard.cpp
  USES checkpoint
  PRIVATE Boost::headers)
set_target_properties(dtrain_logs PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
