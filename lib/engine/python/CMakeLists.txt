# The engine as a library for Python to load. It needs no header or library of Python's, so one build serves
# every version.
add_library(dtrain_python MODULE bridge.cpp data.cpp host.cpp loss.cpp model.cpp)
dtrain_compile_options(dtrain_python)
dtrain_uses_torch(dtrain_python)
target_link_libraries(dtrain_python PRIVATE dtrain::engine)
target_link_options(dtrain_python PRIVATE LINKER:--exclude-libs,ALL,--no-undefined)
set_target_properties(dtrain_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${DTRAIN_LIBEXEC_DIR} DEFINE_SYMBOL "")

file(MAKE_DIRECTORY ${DTRAIN_LIBEXEC_DIR}/python)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/lib/python/dtrain ${DTRAIN_LIBEXEC_DIR}/python/dtrain SYMBOLIC)
