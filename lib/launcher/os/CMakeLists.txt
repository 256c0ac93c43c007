dtrain_module(os
  SOURCES asio.cpp background.cpp capture.cpp endpoint.cpp gpus.cpp host.cpp job_signals.cpp keeper.cpp
          keeper_process.cpp kernel_log.cpp line_socket.cpp listener.cpp log.cpp network.cpp numa.cpp pipe.cpp
          private_listener.cpp processes.cpp resources.cpp screen.cpp signal_names.cpp signals.cpp socket_owner.cpp
          terminal.cpp timer.cpp watched_fd.cpp
  USES common
  PUBLIC asio
  PRIVATE ${CMAKE_DL_LIBS})
dtrain_use_headers(dtrain_os PRIVATE spdlog::spdlog_header_only)
# spdlog's thread-local objects would need glibc 2.18.
set_source_files_properties(log.cpp PROPERTIES COMPILE_DEFINITIONS "SPDLOG_FMT_EXTERNAL;SPDLOG_NO_TLS")
