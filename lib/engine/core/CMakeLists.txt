dtrain_module(core
  SOURCES bytes.cpp checksum_cache.cpp evaluation.cpp fingerprint.cpp foreign_files.cpp pickle.cpp pieces.cpp
          spill.cpp tree.cpp
  USES common
  PUBLIC LibTorch::cpu
  PRIVATE ZLIB::ZLIB)
target_include_directories(dtrain_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
set_source_files_properties(bytes.cpp checksum_cache.cpp evaluation.cpp fingerprint.cpp foreign_files.cpp
  PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
