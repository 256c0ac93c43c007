dtrain_module(checkpoint SOURCES checkpoints.cpp output_folder.cpp shards.cpp tensor_file.cpp torch_file.cpp
  USES config core)
set_source_files_properties(output_folder.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
