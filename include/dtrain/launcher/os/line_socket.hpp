#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "dtrain/launcher/os/watched_fd.hpp"

namespace dtrain::os {

/// A stream socket that carries lines both ways. It stays open for as long as it is owned, and its
/// handlers may let go of it.
class LineSocket : public std::enable_shared_from_this<LineSocket> {
 public:
  struct Handlers {
    std::function<void(std::string_view)> on_line;  ///< Without the newline.
    std::function<void(int)> on_close;              ///< With errno, or 0 if the peer closed it.
  };

  /// A longer line closes the socket with EMSGSIZE.
  LineSocket(boost::asio::io_context& io, UniqueFd socket, size_t max_line_bytes);

  /// `received` is what was already read from the socket.
  void start(Handlers handlers, std::string received = {});
  void set_line_limit(size_t bytes) { max_line_bytes_ = bytes; }

  /// Never blocks. The text is shared so that a broadcast is held once.
  void send(std::shared_ptr<const std::string> text);
  void send(std::string text) { send(std::make_shared<const std::string>(std::move(text))); }

  /// Delivers what has arrived, now.
  void drain();

  int fd() { return socket_.get(); }

 private:
  void watch();
  bool read_once();
  void deliver_lines(size_t from);
  void flush();
  void close(int error);

  WatchedFd socket_;
  size_t max_line_bytes_;
  Handlers handlers_;
  std::string input_;
  std::deque<std::shared_ptr<const std::string>> output_;
  size_t sent_ = 0;  ///< Of output_.front().
  bool delivering_ = false;
};

}  // namespace dtrain::os
