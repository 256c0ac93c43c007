dtrain_unit_tests(monitoring SOURCES history_test.cpp straggler_detector_test.cpp top_test.cpp LINK dtrain::agent)
