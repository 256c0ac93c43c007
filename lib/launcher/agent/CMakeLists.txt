# sitecustomize.py is last, so that a probe which is still being unpacked is never loaded.
dtrain_embed(${CMAKE_CURRENT_BINARY_DIR}/probe_files.inc ${CMAKE_CURRENT_SOURCE_DIR}/probe
  _dtrain_probe/__init__.py _dtrain_probe/channel.py _dtrain_probe/collectives.py _dtrain_probe/imports.py
  _dtrain_probe/spare.py _dtrain_probe/witness.py sitecustomize.py)

dtrain_module(agent
  SOURCES agent.cpp crew.cpp environment.cpp epilogue.cpp error_file.cpp health_check.cpp
          host_evidence.cpp launcher.cpp log_layout.cpp metrics.cpp monitor.cpp probe.cpp shutdown.cpp spares.cpp
          worker.cpp worker_channel.cpp
  USES options runs)
target_include_directories(dtrain_agent PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
