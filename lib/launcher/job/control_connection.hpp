#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include <boost/asio/ip/tcp.hpp>

#include "dtrain/launcher/os/line_socket.hpp"
#include "dtrain/launcher/os/timer.hpp"
#include "dtrain/launcher/rendezvous/coordinator_link.hpp"

namespace dtrain::job {

/// One end of a connection between a node and its coordinator: the handshake, then lines and heartbeats.
///
/// In the handshake each end proves that it knows the job's token, without sending it. Any handler may
/// destroy the connection.
class ControlConnection {
 public:
  enum class End { kNode, kCoordinator };
  using Closure = rendezvous::Closure;
  struct Handlers {
    std::function<void()> on_open;
    std::function<void(std::string_view)> on_line;
    std::function<void(bool)> on_silence;  ///< With false when the peer is heard again.
    std::function<void(Closure, const std::string&)> on_close;
    /// At the node's end: the coordinator has answered what was sent at this time.
    std::function<void(double)> on_echo;
  };

  ControlConnection(boost::asio::io_context& io, boost::asio::ip::tcp::socket socket, End end,
                    std::string token);

  /// `received` is what was already read from the socket.
  void start(Handlers handlers, std::string received = {});
  void send(std::shared_ptr<const std::string> line) { socket_->send(std::move(line)); }

  /// Starts heartbeats. Silence is counted in missed beats rather than on the clock, so that time for which
  /// this process was itself suspended or starved is not held against the peer.
  ///
  /// A node's heartbeat is a line with the time on its clock, and the coordinator's repeats the latest of
  /// those.
  void beat_by(const rendezvous::Rules& rules);

  const boost::asio::ip::tcp::endpoint& local() const { return local_; }
  const boost::asio::ip::tcp::endpoint& remote() const { return remote_; }

 private:
  void on_line(std::string_view line);
  void shake_hands(std::string_view line);
  std::string proof(End of) const;
  void open();
  void beat();
  void on_beat(std::string_view line);
  void close(Closure closure, const std::string& reason);

  End end_;
  std::string token_;
  boost::asio::ip::tcp::endpoint local_;
  boost::asio::ip::tcp::endpoint remote_;
  std::shared_ptr<os::LineSocket> socket_;
  Handlers handlers_;
  std::string own_nonce_;
  std::string peer_nonce_;
  bool open_ = false;
  os::Timer timer_;
  double beat_seconds_ = 0;
  int missed_beats_ = 0;
  double created_;
  std::string last_beat_;
};

}  // namespace dtrain::job
