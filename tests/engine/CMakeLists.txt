dtrain_unit_tests(engine
  SOURCES checkpoint_test.cpp collectives_test.cpp config_test.cpp data_test.cpp kernels_test.cpp
          segment_test.cpp train_test.cpp
  LINK dtrain::engine)
dtrain_uses_torch(engine_tests)
target_include_directories(engine_tests PRIVATE ${PROJECT_SOURCE_DIR}/lib/engine/collectives
                                                ${PROJECT_SOURCE_DIR}/lib/engine/train)
target_compile_options(engine_tests PRIVATE -O2)  # As the precompiled header was.

add_library(stand_in OBJECT stand_in/kernels.cpp stand_in/nccl.cpp stand_in/runtime.cpp)
dtrain_compile_options(stand_in)
dtrain_uses_torch(stand_in)
target_link_libraries(stand_in PUBLIC dtrain::engine)

# With test-worker, this makes the folder an engine for Python components too.
add_library(test_python MODULE $<TARGET_OBJECTS:dtrain_python>)
target_link_libraries(test_python PRIVATE stand_in)
set_target_properties(test_python PROPERTIES OUTPUT_NAME dtrain_python LINKER_LANGUAGE CXX)
foreach(name libtorch-version python)
  file(CREATE_LINK ${DTRAIN_LIBEXEC_DIR}/${name} ${CMAKE_CURRENT_BINARY_DIR}/${name} SYMBOLIC)
endforeach()

add_executable(test-worker test_worker.cpp)
dtrain_compile_options(test-worker)
dtrain_uses_torch(test-worker)
target_link_libraries(test-worker PRIVATE stand_in)
# For scripts/gpu-tests, whose command links `torch` to the other host's.
set(rpath "$ORIGIN/../../libexec/dtrain/lib:$ORIGIN/../../torch/lib")
set_property(TARGET test-worker APPEND PROPERTY BUILD_RPATH "${rpath}")
install(TARGETS test-worker DESTINATION tests/engine COMPONENT gpu-tests EXCLUDE_FROM_ALL)
install(CODE "file(RPATH_SET FILE \"\${CMAKE_INSTALL_PREFIX}/tests/engine/test-worker\" NEW_RPATH [[${rpath}]])"
        COMPONENT gpu-tests EXCLUDE_FROM_ALL)

add_executable(engine-bench EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tests/bench/engine_bench.cpp)
dtrain_compile_options(engine-bench)
dtrain_uses_torch(engine-bench)
target_link_libraries(engine-bench PRIVATE dtrain::engine)
