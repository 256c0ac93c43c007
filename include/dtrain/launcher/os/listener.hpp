#pragma once

#include <functional>

#include "dtrain/launcher/os/watched_fd.hpp"

namespace dtrain::os {

/// Accepts connections on a listening socket.
class Listener {
 public:
  Listener(boost::asio::io_context& io, UniqueFd socket, std::function<void(UniqueFd)> on_connection);

  /// Accepts what is waiting, now.
  void drain();

 private:
  void watch();

  WatchedFd socket_;
  Timer retry_;
  std::function<void(UniqueFd)> on_connection_;
};

}  // namespace dtrain::os
