dtrain_module(common
  SOURCES channel.cpp files.cpp fmt.cpp json.cpp kept_state.cpp phrases.cpp random_hex.cpp suggestions.cpp
          unix_socket.cpp
  PUBLIC nlohmann_json::nlohmann_json Threads::Threads)
dtrain_use_headers(dtrain_common PUBLIC fmt::fmt)
set_source_files_properties(fmt.cpp PROPERTIES COMPILE_OPTIONS
  "$<IF:$<CXX_COMPILER_ID:Clang>,-femit-all-decls;-O0,-fkeep-inline-functions>")
