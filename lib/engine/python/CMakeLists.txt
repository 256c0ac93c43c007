# The engine as a library for Python to load. It needs no header or library of Python's, so one build serves
# every version.
add_library(dtrain_python MODULE bridge.cpp data.cpp host.cpp loss.cpp model.cpp)
dtrain_compile_options(dtrain_python)
dtrain_uses_torch(dtrain_python)
target_link_libraries(dtrain_python PRIVATE dtrain::engine)
target_link_options(dtrain_python PRIVATE LINKER:--exclude-libs,ALL,--no-undefined)

# Python has loaded the system's libstdc++ by then. All that GCC 14's lacks is the wait of std::stop_token, so
# the library brings that along.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.a OUTPUT_VARIABLE runtime
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
add_custom_command(OUTPUT atomic.o COMMAND ${CMAKE_AR} x ${runtime} atomic.o DEPENDS ${runtime} VERBATIM)
target_sources(dtrain_python PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/atomic.o)

set_target_properties(dtrain_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${DTRAIN_LIBEXEC_DIR} DEFINE_SYMBOL "")

file(MAKE_DIRECTORY ${DTRAIN_LIBEXEC_DIR}/python)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/lib/python/dtrain ${DTRAIN_LIBEXEC_DIR}/python/dtrain SYMBOLIC)
