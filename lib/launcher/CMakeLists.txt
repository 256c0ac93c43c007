include(${PROJECT_SOURCE_DIR}/scripts/cmake/Embed.cmake)

find_package(Boost 1.91 REQUIRED CONFIG)
find_package(spdlog 1.17 REQUIRED)

add_library(asio INTERFACE)
target_link_libraries(asio INTERFACE Boost::headers)
target_compile_definitions(asio INTERFACE BOOST_ASIO_SEPARATE_COMPILATION)

set(headers <boost/asio/io_context.hpp> <boost/asio/ip/tcp.hpp> <boost/asio/posix/stream_descriptor.hpp>
            <boost/asio/steady_timer.hpp>)
set_property(GLOBAL PROPERTY DTRAIN_ASIO_HEADERS ${headers})
dtrain_precompiled_header(dtrain_launcher_headers ${headers} <dtrain/common/json.hpp>)
target_link_libraries(dtrain_launcher_headers PRIVATE asio)

foreach(module os store state report health rendezvous output runs job options agent cluster translate sweep doctor)
  add_subdirectory(${module})
endforeach()
