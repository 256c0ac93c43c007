include(${PROJECT_SOURCE_DIR}/scripts/cmake/Embed.cmake)

find_package(Boost 1.91 REQUIRED CONFIG)
find_package(spdlog 1.17 REQUIRED)

foreach(module os store state report health rendezvous output runs job options agent cluster translate sweep doctor)
  add_subdirectory(${module})
endforeach()
