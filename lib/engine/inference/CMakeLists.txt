dtrain_module(inference SOURCES predict.cpp prediction_files.cpp score.cpp trained_model.cpp USES train)
