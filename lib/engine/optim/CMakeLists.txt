dtrain_module(optim SOURCES groups.cpp optimizer.cpp schedule.cpp update_rules.cpp USES parallel)
set_source_files_properties(schedule.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
