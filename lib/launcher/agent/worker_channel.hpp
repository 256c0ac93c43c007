#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "dtrain/common/channel.hpp"
#include "dtrain/launcher/os/line_socket.hpp"
#include "dtrain/launcher/os/private_listener.hpp"

namespace dtrain::agent {

/// The launcher's end of one worker's channel. A wrapper such as `bash run.sh` may run several programs that
/// connect in turn; the launcher speaks to the latest that is still there.
class WorkerChannel {
 public:
  struct Handlers {
    std::function<void()> on_attach;
    std::function<void(channel::Up, pid_t sender)> on_message;
    std::function<void(std::string_view)> on_stack_line;
  };
  struct Peer {
    pid_t pid = 0;
    channel::Hello hello;
    std::shared_ptr<os::LineSocket> socket;
  };

  /// Throws Error.
  WorkerChannel(boost::asio::io_context& io, Handlers handlers);

  const std::string& address() const { return listener_.address(); }
  /// Null if nothing is connected.
  const Peer* peer() const { return peers_.empty() ? nullptr : &peers_.back(); }
  void send(const channel::Down& message);

  /// Delivers all that has been written so far.
  void drain();

 private:
  void accept(UniqueFd socket, pid_t pid);

  boost::asio::io_context& io_;
  Handlers handlers_;
  os::PrivateListener listener_;
  std::list<Peer> peers_;
};

}  // namespace dtrain::agent
