dtrain_module(data
  SOURCES array_file.cpp arrays.cpp data.cpp data_file.cpp folders.cpp image.cpp image_codec.cpp image_files.cpp
          loader.cpp order.cpp split.cpp tokens.cpp transforms.cpp
  USES config device
  PRIVATE libjpeg-turbo::jpeg PNG::PNG)
set_source_files_properties(data_file.cpp image.cpp image_codec.cpp order.cpp transforms.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(image.cpp PROPERTIES COMPILE_OPTIONS -O3)  # Vectorises the loops over pixels.
