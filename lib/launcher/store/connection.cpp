#include "connection.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/socket_owner.hpp"

namespace dtrain::store {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;

constexpr size_t kSmallBuffer = 1024;
constexpr size_t kStreamingBuffer = size_t{256} << 10;
/// Requests wait while this much is unsent, so a client that never reads cannot pile up replies.
constexpr size_t kReplyBacklog = size_t{256} << 10;
/// Longer than TCP takes to resend a lost packet.
constexpr auto kQuietTime = std::chrono::milliseconds(500);

}  // namespace

ServerState::ServerState(asio::io_context& io, Server::ForeignHandler foreign_handler, Limits memory_limits,
                         Access allowed)
    : on_foreign(std::move(foreign_handler)),
      limits(memory_limits),
      access(allowed),
      keys(limits.stored_bytes,
           [this](Client& client) {
             released.push_back(static_cast<Connection&>(client).shared_from_this());
           }),
      busy_poll(std::make_shared<BusyPoll>(io)) {}

bool ServerState::admits(int socket) {
  if (access == Access::kAnyone) return true;
  const std::optional<uid_t> user = os::peer_user(socket);
  if (user == ::geteuid() || user == uid_t{0}) return true;
  if (!std::exchange(has_refused, true)) {
    log::warning("the store refused a connection from {}. If it is the job's own, give --open-store.",
                 user ? fmt::format("user {}", *user) : "another host or container, or one that had hung up");
  }
  return false;
}

void ServerState::shed_memory() {
  while (buffered_bytes + keys.lingering_bytes() > limits.buffered_bytes) {
    const size_t fair_share = limits.buffered_bytes / std::max<size_t>(1, pending.size() + clients.size());
    const auto heavy = [&](const auto& connection) { return connection->weight() >= fair_share; };
    auto found = std::ranges::find_if(pending, heavy);
    if (found == pending.end()) {
      found = std::ranges::find_if(clients, heavy);
      if (found == clients.end()) return;
    }
    (*found)->close();
  }
}

void Connection::open(ServerState& state, Socket socket) {
  const auto connection = std::make_shared<Connection>(state, std::move(socket));
  connection->place_ = state.pending.insert(state.pending.end(), connection);
  connection->read();
}

void Connection::close() {
  if (!state_) return;
  ServerState& state = *std::exchange(state_, nullptr);
  state.keys.cancel_wait(*this);
  state.buffered_bytes -= buffered_bytes_;
  replies.consume(replies.size());
  quiet_.reset();
  error_code ignored;
  std::ignore = socket_.close(ignored);
  input_ = {};
  (is_client_ ? state.clients : state.pending).erase(place_);
}

void Connection::read() {
  make_room();
  socket_.async_read_some(asio::buffer(input_.bytes.get() + end_, input_.capacity - end_),
                          [self = shared_from_this()](error_code error, size_t bytes) {
                            if (error) self->close();
                            if (self->state_) self->received(bytes);
                          });
  account();
}

void Connection::make_room() {
  const size_t held = end_ - begin_;
  size_t wanted = kSmallBuffer;
  if (streaming_) wanted = std::max(std::min(4 * input_.capacity, kStreamingBuffer), 2 * held);
  // Pages that are never written cost nothing, and the slack lets a long request end in this buffer.
  if (held > 0) wanted = std::max(wanted, std::max(decoder_.size(), held) + kSmallBuffer / 2);
  if (wanted > input_.capacity || (held == 0 && wanted < input_.capacity)) {
    move_to_buffer_of(wanted);
  } else if (begin_ > 0) {
    std::memmove(input_.bytes.get(), input_.bytes.get() + begin_, held);
  }
  begin_ = 0;
  end_ = held;
}

void Connection::move_to_buffer_of(size_t capacity) {
  Buffer& spare = state_->spare;
  const bool spare_fits = capacity <= spare.capacity && spare.capacity <= 2 * capacity;
  Buffer other = spare_fits ? std::exchange(spare, {})
                            : Buffer{std::make_unique_for_overwrite<char[]>(capacity), capacity};
  std::ranges::copy(unread(), other.bytes.get());
  std::swap(input_, other);
  if (other.capacity >= kStreamingBuffer && other.capacity <= 2 * kMaxValueBytes) spare = std::move(other);
}

void Connection::received(size_t bytes) {
  state_->busy_poll->on_request();
  end_ += bytes;
  streaming_ = end_ == input_.capacity;
  quiet_.reset();
  if (!std::exchange(has_spoken_, true)) {
    if (unread().starts_with(Server::kForeignFirstByte)) return hand_over();
    if (!state_->admits(socket_.native_handle())) return close();
  }
  serve();
  if (state_ && unread().size() > kMaxRequestBytes + kSmallBuffer) close();
  if (state_) read();
  if (state_) state_->shed_memory();
}

void Connection::hand_over() {
  const Server::ForeignHandler on_foreign = state_->on_foreign;
  std::string first_bytes(unread());
  asio::ip::tcp::socket socket(std::move(socket_));
  close();
  error_code ignored;
  std::ignore = socket.non_blocking(false, ignored);
  if (on_foreign) on_foreign(std::move(socket), std::move(first_bytes));
}

void Connection::serve() {
  ServerState& state = *state_;
  for (bool more = true; more;) {
    const bool valid = execute_requests();
    more = replies.size() >= kReplyBacklog;
    if (!flush() || !valid) close();
    more = more && state_ && !blocked_;
  }
  for (const auto& connection : state.released) {
    if (connection->state_ && !connection->flush()) connection->close();
    if (connection->state_) connection->account();
  }
  state.released.clear();
}

bool Connection::execute_requests() {
  while (begin_ < end_ && replies.size() < kReplyBacklog) {
    const Decoded decoded = decoder_.decode(unread(), state_->request);
    if (decoded == Decoded::kAmbiguous) await_rest_of_request();
    if (decoded != Decoded::kRequest) return decoded != Decoded::kInvalid;
    begin_ += decoder_.size();
    Connections& from = std::exchange(is_client_, true) ? state_->clients : state_->pending;
    state_->clients.splice(state_->clients.end(), from, place_);
    if (decoder_.old_client()) state_->keys.cancel_wait(*this);
    if (!state_->keys.execute(*this, state_->request)) return false;
  }
  return true;
}

void Connection::await_rest_of_request() {
  quiet_ = std::make_unique<asio::steady_timer>(socket_.get_executor(), kQuietTime);
  quiet_->async_wait([self = shared_from_this()](error_code error) {
    if (error || !self->quiet_ || self->socket_.available(error) > 0) return;
    self->decoder_.assume_delete();
    self->serve();
  });
}

/// Sends what the socket will take. False if the peer is gone.
bool Connection::flush() {
  while (replies.size() > 0 && !blocked_) {
    std::array<std::string_view, 32> pieces;
    std::array<iovec, pieces.size()> vectors;
    const size_t count = replies.peek(pieces);
    for (size_t index = 0; index < count; ++index) {
      vectors[index] = {const_cast<char*>(pieces[index].data()), pieces[index].size()};
    }
    const msghdr message{.msg_iov = vectors.data(), .msg_iovlen = count};
    const int fd = socket_.native_handle();
    const ssize_t sent = count == 1 ? ::send(fd, pieces[0].data(), pieces[0].size(), MSG_NOSIGNAL)
                                    : ::sendmsg(fd, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) return false;
    blocked_ = sent < 0;
    if (!blocked_) {
      replies.consume(sent);
      continue;
    }
    socket_.async_wait(Socket::wait_write, [self = shared_from_this()](error_code) {
      self->blocked_ = false;
      if (self->state_) self->serve();
      if (self->state_) self->account();
    });
  }
  return true;
}

void Connection::account() {
  const size_t bytes = input_.capacity + replies.own_bytes() + wait_bytes;
  state_->buffered_bytes += bytes - std::exchange(buffered_bytes_, bytes);
}

}  // namespace dtrain::store
