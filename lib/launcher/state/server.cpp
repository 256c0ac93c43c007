#include "dtrain/launcher/state/server.hpp"

#include "dtrain/common/files.hpp"
#include "session.hpp"

namespace dtrain::state {
namespace {

/// Before a line says which ranks are awaited.
constexpr double kPatienceSeconds = 30;
/// For the last round of a job, which its workers do not wait for.
constexpr double kLastRoundSeconds = 2;

}  // namespace

Server::Server(boost::asio::io_context& io)
    : io_(io),
      listener_(io, "the socket for kept state",
                [this](UniqueFd socket, pid_t) { accept(std::move(socket)); }),
      waiting_timer_(io),
      cancel_timer_(io) {}

Server::~Server() {
  if (cancel_) cancel(*cancel_);
}

void Server::begin(Membership membership) {
  all_connected_ = true;  // Turns away what the last attempt has left waiting.
  listener_.drain();
  all_connected_ = false;
  workers_.clear();
  waiting_timer_.cancel();
  if (cancel_) cancel(*cancel_);
  membership_ = std::move(membership);
}

void Server::accept(UniqueFd socket) {
  if (all_connected_) {
    const Opened refusal{.error = "a job keeps one state, and this rank has had one. Put all objects in one"};
    write_all(socket.get(), encode(refusal));
    return;
  }
  workers_.push_back(std::move(socket));
  all_connected_ = std::ssize(workers_) == membership_.workers;
  if (!all_connected_) {
    return waiting_timer_.set(kPatienceSeconds, [this] {
      log::warning("{} of this node's {} ranks wait for the others to make a dtrain.State, which all must",
                   workers_.size(), membership_.workers);
    });
  }
  waiting_timer_.cancel();
  if (!cache_) {
    cache_ = std::make_shared<CommitCache>(io_);
    thread_ = std::make_unique<os::Background>(io_);
  }
  cancel_ = std::make_shared<UniqueFd>(make_cancel());
  thread_->run([cache = cache_, membership = membership_, cancel = cancel_,
                workers = std::make_shared<std::vector<UniqueFd>>(std::exchange(workers_, {}))] {
    run_session(*cache, membership, std::move(*workers), cancel->get());
  });
}

void Server::finish(std::function<void()> on_finished) {
  waiting_timer_.cancel();
  if (!cache_) return on_finished();
  cancel_timer_.set(kLastRoundSeconds, [this] { cancel(*cancel_); });
  thread_->run([cache = cache_] { cache->write_all(); });
  thread_->then(std::move(on_finished));
}

}  // namespace dtrain::state
