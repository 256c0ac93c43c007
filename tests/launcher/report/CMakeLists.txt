dtrain_unit_tests(report SOURCES diagnosis_test.cpp report_test.cpp saved_log_test.cpp mesh_test.cpp other_logs_test.cpp
  LINK dtrain::rendering dtrain::saved_log)

add_executable(report_scale EXCLUDE_FROM_ALL scale.cpp)
dtrain_compile_options(report_scale)
dtrain_reuse_header(report_scale dtrain_launcher_headers)
target_link_libraries(report_scale PRIVATE dtrain::rendering)
