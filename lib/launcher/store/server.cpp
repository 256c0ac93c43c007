#include "dtrain/launcher/store/server.hpp"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <vector>

#include "connection.hpp"
#include "dtrain/common/unique_fd.hpp"

namespace dtrain::store {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

/// Other work on the loop gets a turn after this many new connections.
constexpr int kAcceptBatch = 64;
constexpr auto kAcceptPause = std::chrono::milliseconds(50);

/// Descriptors from this number up are left to the rest of the process, to start workers and write reports.
rlim_t first_reserved_descriptor() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur - std::min<rlim_t>(128, limit.rlim_cur / 4);
}

}  // namespace

class Server::Impl {
 public:
  Impl(asio::io_context& io, ForeignHandler on_foreign, Limits limits, Access access)
      : io_(io), state_(io, std::move(on_foreign), limits, access) {}

  ~Impl() {
    reset();
    while (!state_.pending.empty()) state_.pending.front()->close();
  }

  void serve(tcp::acceptor acceptor) {
    acceptor.non_blocking(true);
    acceptor.set_option(tcp::no_delay(true));  // Accepted sockets inherit it.
    const tcp protocol = acceptor.local_endpoint().protocol();
    accept(listeners_.emplace_back(new Listener{std::move(acceptor), protocol, asio::steady_timer(io_)}));
  }

  void stop_listening() { listeners_.clear(); }

  void reset() {
    while (!state_.clients.empty()) state_.clients.front()->close();
    for (const auto& connection : Connections(state_.pending)) {
      if (connection->has_spoken()) connection->close();
    }
    state_.keys.clear();
  }

 private:
  struct Listener {
    tcp::acceptor acceptor;
    tcp protocol;
    asio::steady_timer pause;
  };

  void accept(const std::shared_ptr<Listener>& held) {
    Listener& listener = *held;
    const auto again = [this, weak = std::weak_ptr(held)](error_code) {
      if (const auto alive = weak.lock()) accept(alive);
    };
    if (accept_batch(listener)) {
      listener.acceptor.async_wait(tcp::acceptor::wait_read, again);
    } else {
      listener.pause.expires_after(kAcceptPause);
      listener.pause.async_wait(again);
    }
  }

  /// False if the system has no room for another connection.
  bool accept_batch(Listener& listener) {
    const rlim_t reserved = first_reserved_descriptor();
    for (int count = 0; count < kAcceptBatch; ++count) {
      UniqueFd fd(
          ::accept4(listener.acceptor.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!fd) return errno == EAGAIN || errno == ECONNABORTED || drop_oldest_pending();
      if (std::cmp_greater_equal(fd.get(), reserved)) {
        if (!drop_oldest_pending()) continue;
        fd.reset(::fcntl(fd.get(), F_DUPFD_CLOEXEC, 0));  // Into the number that has come free.
      }
      Connection::Socket socket(io_.get_executor());
      error_code error;
      if (socket.assign(listener.protocol, fd.get(), error)) continue;
      fd.release();
      Connection::open(state_, std::move(socket));
    }
    return true;
  }

  bool drop_oldest_pending() {
    if (state_.pending.empty()) return false;
    state_.pending.front()->close();
    return true;
  }

  asio::io_context& io_;
  ServerState state_;
  std::vector<std::shared_ptr<Listener>> listeners_;
};

Server::Server(asio::io_context& io, ForeignHandler on_foreign, Limits limits, Access access)
    : impl_(std::make_unique<Impl>(io, std::move(on_foreign), limits, access)) {}

Server::~Server() = default;

void Server::serve(tcp::acceptor acceptor) { impl_->serve(std::move(acceptor)); }

void Server::stop_listening() { impl_->stop_listening(); }

void Server::reset() { impl_->reset(); }

}  // namespace dtrain::store
