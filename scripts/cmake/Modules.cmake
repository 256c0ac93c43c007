# Warnings and code generation for every target of ours.
function(dtrain_compile_options target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                                           -ffunction-sections -fdata-sections)
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${DTRAIN_WERROR})
endfunction()

# dtrain_use_headers(<target> <scope> <library>): compiles against a library without linking what it links.
function(dtrain_use_headers target scope library)
  target_include_directories(${target} SYSTEM ${scope} $<TARGET_PROPERTY:${library},INTERFACE_INCLUDE_DIRECTORIES>)
endfunction()

# dtrain_precompiled_header(<name> <header>...): a header for many targets, which must be compiled with its options.
# Parsing the standard library, Asio and the JSON library would otherwise be most of the build's time, and the lint's.
function(dtrain_precompiled_header name)
  add_library(${name} OBJECT ${PROJECT_SOURCE_DIR}/scripts/cmake/empty.cpp)
  dtrain_compile_options(${name})
  target_link_libraries(${name} PRIVATE $<COMPILE_ONLY:dtrain::common>)
  target_precompile_headers(${name} PRIVATE <algorithm> <chrono> <deque> <filesystem> <future> <list> <map> <ranges>
    <set> <unordered_map> <fmt/ranges.h> ${ARGN})
  add_dependencies(precompiled_headers ${name})
endfunction()
add_custom_target(precompiled_headers)

function(dtrain_reuse_header target name)
  target_compile_options(${target} PRIVATE $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-fPIC>)  # As the header.
  target_precompile_headers(${target} REUSE_FROM ${name})
endfunction()

# dtrain_module(<name> SOURCES <file>... [USES <module>...] [PUBLIC <target>...] [PRIVATE <target>...])
#
# Makes the current folder under lib/ the static library dtrain::<name>, with the headers that others
# need in the same folder under include/dtrain/. It may include only the modules that it USES, and those that they use.
function(dtrain_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES;PUBLIC;PRIVATE")
  set(target dtrain_${name})
  add_library(${target} STATIC ${arg_SOURCES})
  add_library(dtrain::${name} ALIAS ${target})
  dtrain_compile_options(${target})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${target} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})

  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR}/lib ${CMAKE_CURRENT_SOURCE_DIR})
  if(folder MATCHES "^launcher/")
    dtrain_reuse_header(${target} dtrain_launcher_headers)
  else()
    set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
    set_property(GLOBAL APPEND PROPERTY DTRAIN_ENGINE_MODULES ${target})
  endif()
  set(visible ${folder})
  foreach(used IN LISTS arg_USES)
    target_link_libraries(${target} PUBLIC dtrain::${used})
    get_target_property(inherited dtrain_${used} DTRAIN_VISIBLE_FOLDERS)
    list(APPEND visible ${inherited})
  endforeach()
  set_target_properties(${target} PROPERTIES DTRAIN_VISIBLE_FOLDERS "${visible}")
  _dtrain_check_includes(${folder} "${visible}")
endfunction()

function(_dtrain_check_includes folder visible)
  file(GLOB files ${PROJECT_SOURCE_DIR}/lib/${folder}/*pp ${PROJECT_SOURCE_DIR}/include/dtrain/${folder}/*pp)
  foreach(file IN LISTS files)
    file(STRINGS ${file} includes REGEX "^#include \"dtrain/")
    foreach(line IN LISTS includes)
      string(REGEX REPLACE "^#include \"dtrain/(.*)/[^/]*$" "\\1" included "${line}")
      if(NOT included IN_LIST visible)
        message(FATAL_ERROR "${file} includes ${included}, which ${folder} does not use. "
                            "Dependencies run one way: see docs/architecture.md.")
      endif()
    endforeach()
  endforeach()
endfunction()
