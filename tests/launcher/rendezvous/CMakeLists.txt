# Unlike the cases, the simulation is optimised.
add_library(simulation STATIC referee.cpp simulation.cpp world.cpp world_network.cpp)
dtrain_compile_options(simulation)
dtrain_reuse_header(simulation dtrain_launcher_headers)
target_link_libraries(simulation PUBLIC dtrain::rendezvous)

dtrain_unit_tests(rendezvous
  SOURCES command_test.cpp job_state_test.cpp node_test.cpp simulation_test.cpp transcript_test.cpp
  LINK simulation)

add_executable(simulate simulate.cpp)
add_executable(coordinator_bench ${PROJECT_SOURCE_DIR}/tests/bench/coordinator_bench.cpp)
foreach(program simulate coordinator_bench)
  dtrain_compile_options(${program})
  dtrain_reuse_header(${program} dtrain_launcher_headers)
  target_link_libraries(${program} PRIVATE simulation)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()
