#pragma once

#include <list>
#include <memory>
#include <string_view>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>

#include "busy_poll.hpp"
#include "dtrain/launcher/store/server.hpp"
#include "key_space.hpp"

namespace dtrain::store {

class Connection;
using Connections = std::list<std::shared_ptr<Connection>>;

struct Buffer {
  std::unique_ptr<char[]> bytes;
  size_t capacity = 0;
};

/// What the connections of one server share. It outlives every open one.
struct ServerState {
  ServerState(boost::asio::io_context& io, Server::ForeignHandler foreign_handler, Limits memory_limits,
              Access allowed);

  bool admits(int socket);
  /// Closes connections until what they hold is within the limit.
  void shed_memory();

  Server::ForeignHandler on_foreign;
  Limits limits;
  Access access;
  bool has_refused = false;
  KeySpace keys;
  Connections pending;  ///< Yet to complete a request; the oldest first.
  Connections clients;  ///< The one that was active longest ago first.
  size_t buffered_bytes = 0;
  std::shared_ptr<BusyPoll> busy_poll;
  Buffer spare;     ///< The last large buffer that was given up, whose pages are already mapped.
  Request request;  ///< Reused, to keep its capacity.
  std::vector<std::shared_ptr<Connection>> released;
};

/// Reads one socket's requests and writes its replies.
// NOLINTNEXTLINE(misc-multiple-inheritance): the key space hands back a Client, which must lead here.
class Connection : public Client, public std::enable_shared_from_this<Connection> {
 public:
  /// Naming the executor saves Asio a virtual call and an allocation in each operation.
  using Socket =
      boost::asio::basic_stream_socket<boost::asio::ip::tcp, boost::asio::io_context::executor_type>;

  /// `socket` is in non-blocking mode.
  static void open(ServerState& state, Socket socket);
  Connection(ServerState& state, Socket socket) : state_(&state), socket_(std::move(socket)) {}

  /// May destroy the connection.
  void close();

  bool has_spoken() const { return has_spoken_; }
  /// The memory that closing it could free.
  size_t weight() const { return buffered_bytes_ + replies.size(); }

 private:
  std::string_view unread() const { return {input_.bytes.get() + begin_, end_ - begin_}; }
  void read();
  void make_room();
  void move_to_buffer_of(size_t capacity);
  void received(size_t bytes);
  void hand_over();
  void serve();
  bool execute_requests();
  void await_rest_of_request();
  bool flush();
  void account();

  ServerState* state_;  ///< Null once closed.
  Socket socket_;
  Connections::iterator place_;
  Decoder decoder_;
  Buffer input_;
  size_t begin_ = 0;
  size_t end_ = 0;
  size_t buffered_bytes_ = 0;
  std::unique_ptr<boost::asio::steady_timer> quiet_;
  bool has_spoken_ = false;
  bool is_client_ = false;
  bool streaming_ = false;  ///< The last read filled the buffer.
  bool blocked_ = false;    ///< It waits for the socket to take more.
};

}  // namespace dtrain::store
