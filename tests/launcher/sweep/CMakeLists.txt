dtrain_unit_tests(sweep SOURCES sweep_test.cpp LINK dtrain::sweep)
target_include_directories(sweep_tests PRIVATE ${PROJECT_SOURCE_DIR}/lib/launcher/sweep)
