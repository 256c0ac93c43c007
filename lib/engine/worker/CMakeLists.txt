dtrain_module(worker
  SOURCES arguments.cpp fit.cpp launch_memory.cpp launcher_channel.cpp launcher_state_client.cpp python_process.cpp
          session.cpp stacks.cpp step_meter.cpp tensor_pool.cpp worker.cpp
  USES inference torchdistill
  PRIVATE cpptrace::cpptrace)
set_source_files_properties(arguments.cpp launch_memory.cpp launcher_channel.cpp python_process.cpp stacks.cpp
  step_meter.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(worker.cpp PROPERTIES COMPILE_DEFINITIONS DTRAIN_VERSION="${PROJECT_VERSION}")

# What a worker links: the whole engine.
add_library(dtrain_engine INTERFACE)
add_library(dtrain::engine ALIAS dtrain_engine)
target_link_libraries(dtrain_engine INTERFACE dtrain::worker)
# PyPI's libtorch.so exports a copy of std::filesystem in which remove_all crashes, so the real one goes first.
target_link_options(dtrain_engine INTERFACE LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
