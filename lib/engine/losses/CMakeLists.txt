dtrain_module(losses SOURCES catalogue.cpp metrics.cpp objective.cpp task.cpp USES device models)
