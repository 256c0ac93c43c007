dtrain_module(state
  SOURCES buffer.cpp commit_cache.cpp commit_schedule.cpp connection.cpp exchange.cpp folder.cpp messages.cpp
          part_check.cpp parts.cpp server.cpp session.cpp transfer.cpp
  USES store)
# -O3 vectorises its loop.
set_source_files_properties(part_check.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
