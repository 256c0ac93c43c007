dtrain_module(train
  SOURCES evaluation.cpp handover.cpp job.cpp job_checks.cpp link.cpp plan.cpp replica.cpp stacks.cpp stages.cpp
          state.cpp trainer.cpp trainer_attempts.cpp worker.cpp
  USES checkpoint data logs losses optim
  PRIVATE cpptrace::cpptrace)
set_source_files_properties(link.cpp stacks.cpp state.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(worker.cpp PROPERTIES COMPILE_DEFINITIONS DTRAIN_VERSION="${PROJECT_VERSION}")

# What a worker links: the whole engine.
add_library(dtrain_engine INTERFACE)
add_library(dtrain::engine ALIAS dtrain_engine)
target_link_libraries(dtrain_engine INTERFACE dtrain::train)
# PyPI's libtorch.so exports a copy of std::filesystem in which remove_all crashes, so the real one goes first.
target_link_options(dtrain_engine INTERFACE LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
