find_package(Catch2 3 REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
include(Catch)

get_property(asio_headers GLOBAL PROPERTY DTRAIN_ASIO_HEADERS)
dtrain_precompiled_header(test_headers ${asio_headers} <catch2/catch_test_macros.hpp>)
target_link_libraries(test_headers PRIVATE asio Catch2::Catch2)
target_compile_options(test_headers PRIVATE -O0)

# Tests reach a module's own headers by their paths below lib/.
include_directories(${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/lib)

# dtrain_unit_tests(<name> SOURCES <file>... LINK <target>...): each Catch2 case becomes the test <name>/<case>.
function(dtrain_unit_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_executable(${name}_tests ${arg_SOURCES})
  dtrain_compile_options(${name}_tests)
  target_compile_options(${name}_tests PRIVATE -O0)  # The code under test is optimised; the cases need not be.
  if(NOT name MATCHES "^(common|engine)$")  # Those two have no Asio.
    dtrain_reuse_header(${name}_tests test_headers)
  endif()
  target_link_libraries(${name}_tests PRIVATE ${arg_LINK} Catch2::Catch2WithMain)
  catch_discover_tests(${name}_tests TEST_PREFIX ${name}/ PROPERTIES LABELS unit TIMEOUT 300)
endfunction()

# dtrain_end_to_end_tests(<folder>): each e2e/<folder>/test_<name>.py becomes the test e2e/<folder>/<name>.
function(dtrain_end_to_end_tests folder)
  file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/e2e/${folder}/test_*.py)
  foreach(file IN LISTS files)
    string(REGEX REPLACE ".*/test_(.*)\\.py" "e2e/${folder}/\\1" name ${file})
    add_test(NAME ${name} COMMAND Python::Interpreter -m pytest -q ${file})
    set_tests_properties(${name} PROPERTIES LABELS "e2e;${folder}" TIMEOUT 1200
      ENVIRONMENT DTRAIN_BUILD_DIR=${PROJECT_BINARY_DIR})
  endforeach()
endfunction()

add_library(fake_cuda SHARED fake_cuda.cpp)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY fake-cuda)

find_path(NVML_INCLUDE_DIR nvml.h PATHS ${CMAKE_PREFIX_PATH} /usr/local/cuda
          PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include REQUIRED)
add_library(fake_nvml SHARED fake_nvml.cpp)
target_include_directories(fake_nvml SYSTEM PRIVATE ${NVML_INCLUDE_DIR})
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY fake-nvml)

foreach(folder common launcher/os launcher/store launcher/report launcher/rendezvous launcher/output
               launcher/cluster launcher/state launcher/monitoring launcher/sweep fuzz)
  add_subdirectory(${folder})
endforeach()
foreach(folder launcher store diagnosis elastic cluster formats manual state monitoring sweep)
  dtrain_end_to_end_tests(${folder})
endforeach()

if(DTRAIN_ENGINE)
  add_subdirectory(engine)
  dtrain_end_to_end_tests(engine)
  dtrain_end_to_end_tests(python)
  # It is long and would start last, which leaves a core idle at the end.
  set_tests_properties(e2e/python/recovery PROPERTIES COST 1000)
endif()
