find_package(CLI11 2.7 REQUIRED)

add_executable(dtrain cli11.cpp detach.cpp doctor.cpp engine_commands.cpp inspect.cpp launch.cpp logs.cpp main.cpp
                      profile.cpp runs.cpp status.cpp stop.cpp store.cpp sweep.cpp top.cpp wait.cpp)
dtrain_compile_options(dtrain)
dtrain_reuse_header(dtrain dtrain_launcher_headers)
target_compile_definitions(dtrain PRIVATE CLI11_COMPILE)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS DTRAIN_VERSION="${PROJECT_VERSION}")
target_link_libraries(dtrain PRIVATE dtrain::agent dtrain::doctor dtrain::saved_log dtrain::sweep CLI11::CLI11)
target_link_options(dtrain PRIVATE LINKER:--as-needed,--gc-sections)
# One file to copy: it needs nothing but glibc. Sanitizers bring the shared runtime with them.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  target_link_options(dtrain PRIVATE -static-libstdc++ -static-libgcc)
endif()
set_target_properties(dtrain PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${DTRAIN_BIN_DIR} SKIP_BUILD_RPATH ON)
