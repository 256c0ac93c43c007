#include "dtrain/launcher/job/service.hpp"

#include "dtrain/common/clock.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::job {
namespace {

using boost::asio::ip::tcp;
using rendezvous::Coordinator;

constexpr double kLingerSeconds = 3;

}  // namespace

Service::Service(boost::asio::io_context& io, std::vector<tcp::acceptor> acceptors, std::string token,
                 LocalNode local, Ledger ledger)
    : io_(io),
      token_(std::move(token)),
      local_(std::move(local)),
      ledger_(std::move(ledger)),
      store_(io, [this](tcp::socket socket,
                        std::string received) { accept(std::move(socket), std::move(received)); }),
      coordinator_(std::make_unique<Coordinator>(random_hex(16), local_.id)),
      decision_timer_(io),
      linger_timer_(io) {
  coordinator_->adopt(ledger_.past, monotonic_seconds());
  for (tcp::acceptor& acceptor : acceptors) store_.serve(std::move(acceptor));
}

void Service::receive_local(rendezvous::Up message) {
  coordinator_->receive(local_.id, std::move(message), monotonic_seconds());
  schedule();
}

void Service::when_deserted(std::function<void()> callback) {
  on_deserted_ = std::move(callback);
  linger_timer_.set(joined_.empty() ? 0 : kLingerSeconds, on_deserted_);
}

void Service::accept(tcp::socket socket, std::string received) {
  const auto peer =
      peers_.insert(peers_.end(), {std::make_unique<ControlConnection>(
                                      io_, std::move(socket), ControlConnection::End::kCoordinator, token_)});
  const auto on_silence = [this, peer](bool silent) {
    if (silent) {
      coordinator_->fell_silent(peer->node, monotonic_seconds());
    } else {
      coordinator_->heard_again(peer->node);
    }
    schedule();
  };
  peer->connection->start(
      {.on_open = [] {},
       .on_line = [this, peer](std::string_view line) { on_line(peer, line); },
       .on_silence = on_silence,
       .on_close = [this, peer](auto closure, auto& reason) { on_close(peer, closure, reason); }},
      std::move(received));
}

void Service::on_line(PeerHandle peer, std::string_view line) {
  std::optional<rendezvous::Up> message = rendezvous::decode_up(line);
  const auto* join = message ? std::get_if<rendezvous::Join>(&*message) : nullptr;
  if (peer->node.empty() && join != nullptr && !join->node.empty() && join->node != local_.id &&
      (!coordinator_->finished() || coordinator_->knows(join->node))) {
    if (const auto earlier = joined_.find(join->node); earlier != joined_.end()) forget(earlier->second);
    peer->node = join->node;
    joined_[peer->node] = peer;
    const auto address = peer->connection->local().address();
    if (outside_address_.empty() && !address.is_loopback()) outside_address_ = address.to_string();
  }
  if (!message || peer->node.empty()) return on_close(peer, ControlConnection::Closure::kByPeer, "");
  const bool joining = join != nullptr;
  coordinator_->receive(peer->node, std::move(*message), monotonic_seconds());
  if (joining) peer->connection->expect_within(coordinator_->rules().silence);
  schedule();
}

void Service::on_close(PeerHandle peer, ControlConnection::Closure closure, const std::string& reason) {
  if (closure == ControlConnection::Closure::kRefused) {
    log::warning("refused a node at {}: {}", peer->connection->remote().address().to_string(), reason);
  } else if (closure == ControlConnection::Closure::kByPeer) {
    coordinator_->disconnected(peer->node, monotonic_seconds());
  } else {
    coordinator_->fell_silent(peer->node, monotonic_seconds());
  }
  forget(peer);
  schedule();
}

void Service::forget(PeerHandle peer) {
  joined_.erase(peer->node);
  peers_.erase(peer);
  if (on_deserted_ && joined_.empty()) linger_timer_.set(0, on_deserted_);
}

void Service::schedule() {
  if (std::exchange(scheduled_, true)) return;
  os::post(io_, lifetime_.guard([this] {
    scheduled_ = false;
    advance();
  }));
}

void Service::advance() {
  for (rendezvous::Delivery& delivery : coordinator_->advance(monotonic_seconds())) {
    queued_.push_back(std::move(delivery));
  }
  deliver_queued();
  if (local_.id.empty() && (coordinator_->finished() || (coordinator_->empty() && attempts_begun_ > 0))) {
    coordinator_ = std::make_unique<Coordinator>(random_hex(16));
    attempts_begun_ = 0;
    outside_address_.clear();
  }
  if (coordinator_->deadline() == rendezvous::kNever) return decision_timer_.cancel();
  decision_timer_.set(coordinator_->deadline() - monotonic_seconds(), [this] { advance(); });
}

void Service::deliver_queued() {
  while (!queued_.empty() && !committing_) {
    const auto* start = std::get_if<rendezvous::Start>(&queued_.front().message);
    if (start != nullptr && start->job.attempts > attempts_begun_) {
      begin_attempt(*start);
      continue;
    }
    deliver(std::move(queued_.front()));
    queued_.pop_front();
  }
}

void Service::begin_attempt(const rendezvous::Start& start) {
  attempts_begun_ = start.job.attempts;
  store_.reset();
  if (!ledger_.commit) return;
  committing_ = true;
  ledger_.commit(start.job, lifetime_.guard([this] {
    committing_ = false;
    schedule();
  }));
}

void Service::deliver(rendezvous::Delivery delivery) {
  if (auto* start = std::get_if<rendezvous::Start>(&delivery.message)) {
    start->coordinator_address = outside_address_;
  }
  if (auto* handover = std::get_if<rendezvous::Handover>(&delivery.message);
      handover != nullptr && joined_.contains(handover->successor)) {
    const ControlConnection& heir = *joined_.at(handover->successor)->connection;
    const auto address = heir.remote().address();
    if (!address.is_loopback() && address != heir.local().address()) handover->address = address.to_string();
  }
  std::shared_ptr<const std::string> line;
  for (const rendezvous::NodeId& node : delivery.to) {
    if (node == local_.id) {
      // Through a copy of the handler, which may destroy this service.
      os::post(io_, lifetime_.guard([on_message = local_.on_message, message = delivery.message]() mutable {
        on_message(std::move(message));
      }));
    } else if (const auto peer = joined_.find(node); peer != joined_.end()) {
      if (!line) line = std::make_shared<const std::string>(encode(delivery.message));
      peer->second->connection->send(line);
    }
  }
}

}  // namespace dtrain::job
