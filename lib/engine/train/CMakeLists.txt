dtrain_module(train
  SOURCES agreement.cpp attempt.cpp evaluate.cpp job.cpp job_checks.cpp loop.cpp messages.cpp options.cpp
          output_writer.cpp plan.cpp replica.cpp selection.cpp stages.cpp state.cpp trainable.cpp training.cpp
          weights.cpp
  USES checkpoint data logs losses optim)
set_source_files_properties(state.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
