#pragma once

#include <functional>
#include <memory>
#include <string>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

namespace dtrain::store {

struct Limits {
  /// Keys, values and queues. A write past it, or past half of it from one client, ends that connection.
  size_t stored_bytes = size_t{2} << 30;
  /// Unfinished requests, waits and unread replies. Past it, the stalest of the heavy connections is closed.
  size_t buffered_bytes = size_t{512} << 20;
};

/// Who may be a client. A foreign connection is for its handler to judge.
enum class Access {
  kAnyone,
  kOwnUser,  ///< Processes on this host that run as this one's user, or as root.
};

/// Serves PyTorch's TCPStore protocol on the thread that runs `io`.
class Server {
 public:
  /// A connection that opens with this byte is not a store client; no operation has this code.
  static constexpr char kForeignFirstByte = '{';
  /// Takes over such a connection, with the bytes that were already read from it.
  using ForeignHandler = std::function<void(boost::asio::ip::tcp::socket, std::string)>;

  /// Without a handler, foreign connections are closed.
  explicit Server(boost::asio::io_context& io, ForeignHandler on_foreign = {}, Limits limits = {},
                  Access access = Access::kAnyone);
  ~Server();

  /// Accepts clients from a listening socket. One server may have several.
  void serve(boost::asio::ip::tcp::acceptor acceptor);

  /// Closes the listening sockets. Connections stay.
  void stop_listening();

  /// Empties the store and drops its clients. Connections that have sent nothing yet are kept.
  void reset();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace dtrain::store
