# An install is a prefix that can be moved: bin/dtrain, libexec/dtrain/ and share/. In a wheel, that prefix is
# the Python environment, so the `dtrain` on PATH is the program itself.

if(SKBUILD)
  set(bin ${SKBUILD_SCRIPTS_DIR})
  set(prefix ${SKBUILD_DATA_DIR})
else()
  set(bin bin)
  set(prefix .)
endif()

# dtrain_set_installed_rpath(<file> <rpath> <component>): a conda compiler writes its own environment into every program,
# which CMake does not know about and would leave there.
function(dtrain_set_installed_rpath file rpath component)
  if(NOT IS_ABSOLUTE ${file})
    set(file "\${CMAKE_INSTALL_PREFIX}/${file}")
  endif()
  if(rpath)
    install(CODE "file(RPATH_SET FILE \"\$ENV{DESTDIR}${file}\" NEW_RPATH [[${rpath}]])" COMPONENT ${component})
  else()
    install(CODE "file(RPATH_REMOVE FILE \"\$ENV{DESTDIR}${file}\")" COMPONENT ${component})
  endif()
endfunction()

install(TARGETS dtrain DESTINATION ${bin} COMPONENT launcher)
dtrain_set_installed_rpath(${bin}/dtrain "" launcher)

set(generated ${PROJECT_BINARY_DIR}/share)
install(CODE "
  set(DTRAIN [[$<TARGET_FILE:dtrain>]])
  set(TEMPLATE [[${PROJECT_SOURCE_DIR}/docs/dtrain.1.in]])
  set(VERSION ${PROJECT_VERSION})
  set(OUTPUT [[${generated}]])
  include([[${CMAKE_CURRENT_LIST_DIR}/WriteShare.cmake]])" COMPONENT launcher)
install(FILES ${generated}/dtrain.bash DESTINATION ${prefix}/share/bash-completion/completions RENAME dtrain COMPONENT launcher)
install(FILES ${generated}/dtrain.zsh DESTINATION ${prefix}/share/zsh/site-functions RENAME _dtrain COMPONENT launcher)
install(FILES ${generated}/dtrain.1 DESTINATION ${prefix}/share/man/man1 COMPONENT launcher)
install(FILES LICENSE NOTICE DESTINATION ${prefix}/share/dtrain COMPONENT launcher)

if(NOT DTRAIN_ENGINE)
  return()
endif()

install(DIRECTORY configs DESTINATION ${prefix}/share/dtrain COMPONENT engine PATTERN __pycache__ EXCLUDE)
install(FILES ${DTRAIN_LIBEXEC_DIR}/libtorch-version DESTINATION ${prefix}/libexec/dtrain COMPONENT engine)
install(TARGETS dtrain-worker dtrain_python RUNTIME_DEPENDENCY_SET engine_libraries
        DESTINATION ${prefix}/libexec/dtrain COMPONENT engine)
install(DIRECTORY lib/python/dtrain DESTINATION ${prefix}/libexec/dtrain/python COMPONENT engine
        PATTERN __pycache__ EXCLUDE)

# The engine brings its libraries along, except LibTorch and what must match LibTorch or the system.
install(RUNTIME_DEPENDENCY_SET engine_libraries DESTINATION ${prefix}/libexec/dtrain/lib COMPONENT engine
  PRE_EXCLUDE_REGEXES "^lib(torch|c10|cu|nv|nccl|gomp|omp)" "^(ld-linux|lib(c|m|dl|rt|pthread)\\.so)"
  DIRECTORIES ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
# A wheel holds no links, so it would hold each library twice.
install(CODE "set(libraries [[${prefix}/libexec/dtrain/lib]])" COMPONENT engine)
install(CODE [[
  cmake_path(ABSOLUTE_PATH libraries BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
  file(GLOB libraries "$ENV{DESTDIR}${libraries}/*")
  foreach(library IN LISTS libraries)
    if(IS_SYMLINK "${library}")
      file(REAL_PATH "${library}" target)
      file(RENAME "${target}" "${library}")
    endif()
  endforeach()
]] COMPONENT engine)
get_directory_property(libtorch_prefix DIRECTORY lib/engine DEFINITION LibTorch_PREFIX)
set(rpath "$ORIGIN/lib")
if(NOT SKBUILD)
  string(APPEND rpath ":${libtorch_prefix}/lib")  # A wheel's engine gets its environment's torch from the launcher.
endif()
string(LENGTH "${rpath}" room)
string(REPEAT "/" ${room} room)
# Leaves room for the installed one.
set_property(TARGET dtrain-worker dtrain_python APPEND PROPERTY BUILD_RPATH "/.${room}")
foreach(file dtrain-worker libdtrain_python.so)
  dtrain_set_installed_rpath(${prefix}/libexec/dtrain/${file} ${rpath} engine)
endforeach()
if(TARGET dtrain_cuda)  # All that it links has been loaded before it.
  install(TARGETS dtrain_cuda DESTINATION ${prefix}/libexec/dtrain/lib COMPONENT engine)
  dtrain_set_installed_rpath(${prefix}/libexec/dtrain/lib/libdtrain_cuda.so "" engine)
endif()

if(SKBUILD)
  return()
endif()

# find_package(dtrain), for a user's own worker.
include(CMakePackageConfigHelpers)
get_property(modules GLOBAL PROPERTY DTRAIN_ENGINE_MODULES)
set_target_properties(dtrain_engine PROPERTIES EXPORT_NAME engine)
install(TARGETS ${modules} dtrain_engine EXPORT dtrain ARCHIVE DESTINATION lib/dtrain COMPONENT development
        INCLUDES DESTINATION include)
install(DIRECTORY include/dtrain DESTINATION include COMPONENT development PATTERN launcher EXCLUDE)
install(EXPORT dtrain NAMESPACE dtrain:: FILE dtrainTargets.cmake DESTINATION lib/cmake/dtrain COMPONENT development)
configure_file(${CMAKE_CURRENT_LIST_DIR}/dtrainConfig.cmake.in dtrainConfig.cmake @ONLY)
write_basic_package_version_file(dtrainConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/dtrainConfig.cmake ${PROJECT_BINARY_DIR}/dtrainConfigVersion.cmake
              ${CMAKE_CURRENT_LIST_DIR}/FindLibTorch.cmake
        DESTINATION lib/cmake/dtrain COMPONENT development)
