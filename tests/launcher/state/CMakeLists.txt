dtrain_unit_tests(state SOURCES state_test.cpp LINK dtrain::state)
