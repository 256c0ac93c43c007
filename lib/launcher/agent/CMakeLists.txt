# sitecustomize.py is last, so that a probe which is still being unpacked is never loaded.
set(python ${PROJECT_SOURCE_DIR}/lib/python)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${python} ${python}/_dtrain_probe/*.py ${python}/dtrain/*.py
     ${python}/dtrain/_engine/*.py)
dtrain_embed(${CMAKE_CURRENT_BINARY_DIR}/probe_files.inc ${python} ${modules} sitecustomize.py)

dtrain_module(agent
  SOURCES agent.cpp environment.cpp error_file.cpp event_hook.cpp events.cpp host_evidence.cpp import_trace.cpp
          launcher.cpp log_layout.cpp metrics.cpp metrics_server.cpp probe.cpp progress_tracker.cpp
          shell_command.cpp shutdown.cpp spares.cpp termination_log.cpp worker.cpp worker_channel.cpp
          worker_group.cpp worker_meter.cpp
  USES health options runs state)
target_include_directories(dtrain_agent PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
