dtrain_module(rendezvous
  SOURCES command_digest.cpp coordinator.cpp coordinator_admission.cpp coordinator_attempts.cpp coordinator_host.cpp
          coordinator_link.cpp coordinator_link_search.cpp election.cpp link_test.cpp live_attempt.cpp messages.cpp
          node.cpp node_decisions.cpp roster.cpp straggler_detector.cpp
  USES diagnosis)
