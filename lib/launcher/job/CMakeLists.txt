dtrain_module(job
  SOURCES control_connection.cpp endings_file.cpp etcd_client.cpp link_tester.cpp network_driver.cpp port.cpp
          service.cpp standalone.cpp
  USES rendezvous runs store)
set_source_files_properties(control_connection.cpp PROPERTIES COMPILE_DEFINITIONS DTRAIN_VERSION="${PROJECT_VERSION}")
