#include "service.hpp"

#include "dtrain/common/clock.hpp"
#include "dtrain/launcher/os/endpoint.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::job {
namespace {

using boost::asio::ip::tcp;
using rendezvous::Closure;
using rendezvous::Coordinator;

/// Where the peer would listen as this job's coordinator: at its own address, on the port that it dialled.
std::string address_of_peer(const ControlConnection& connection) {
  return os::Endpoint{connection.remote().address().to_string(), connection.local().port()}.text();
}

}  // namespace

Service::Service(boost::asio::io_context& io, std::string token, store::Access access, Handlers handlers)
    : io_(io),
      token_(std::move(token)),
      handlers_(std::move(handlers)),
      store_(
          io,
          [this](tcp::socket socket, std::string received) {
            accept(std::move(socket), std::move(received));
          },
          {}, access) {}

void Service::listen(std::vector<tcp::acceptor> acceptors) {
  for (tcp::acceptor& acceptor : acceptors) store_.serve(std::move(acceptor));
}

void Service::close() {
  store_.stop_listening();
  joined_.clear();
  peers_.clear();
}

void Service::accept(tcp::socket socket, std::string received) {
  const auto peer =
      peers_.insert(peers_.end(), {std::make_unique<ControlConnection>(
                                      io_, std::move(socket), ControlConnection::End::kCoordinator, token_)});
  const auto on_silence = [this, peer](bool silent) {
    Coordinator* coordinator = handlers_.coordinator();
    if (coordinator == nullptr) return;
    silent ? coordinator->fell_silent(peer->node, monotonic_seconds()) : coordinator->heard_again(peer->node);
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
  auto* join = message ? std::get_if<rendezvous::Join>(&*message) : nullptr;
  auto* rival = message ? std::get_if<rendezvous::Announce>(&*message) : nullptr;
  if (join != nullptr && peer->node.empty() && !join->node.empty()) on_join(peer, *join);
  if (rival != nullptr && rival->address.empty()) rival->address = address_of_peer(*peer->connection);
  if (!message || (peer->node.empty() && rival == nullptr)) return on_close(peer, Closure::kByPeer, "");
  const rendezvous::Rules theirs = join != nullptr ? join->rules : rendezvous::Rules();
  const bool joining = join != nullptr;
  handlers_.on_message(peer->node, std::move(*message));
  if (!joining) return;
  const Coordinator* coordinator = handlers_.coordinator();
  peer->connection->beat_by(coordinator != nullptr ? coordinator->rules() : theirs);
}

void Service::on_join(PeerHandle peer, rendezvous::Join& join) {
  if (const auto earlier = joined_.find(join.node); earlier != joined_.end()) forget(earlier->second);
  peer->node = join.node;
  joined_[peer->node] = peer;
  const auto ours = peer->connection->local().address();
  const auto theirs = peer->connection->remote().address();
  if (!ours.is_loopback() && (outside_address_.empty() || theirs != ours)) {
    outside_address_ = ours.to_string();
  }
  if (!theirs.is_loopback() && theirs != ours) join.address = address_of_peer(*peer->connection);
}

void Service::on_close(PeerHandle peer, Closure closure, const std::string& reason) {
  if (closure == Closure::kIncompatible) {
    log::warning("refused a node at {}: {}", peer->connection->remote().address().to_string(), reason);
  }
  if (Coordinator* coordinator = peer->node.empty() ? nullptr : handlers_.coordinator()) {
    closure == Closure::kByPeer ? coordinator->disconnected(peer->node, monotonic_seconds())
                                : coordinator->fell_silent(peer->node, monotonic_seconds());
  }
  forget(peer);
}

void Service::forget(PeerHandle peer) {
  joined_.erase(peer->node);
  peers_.erase(peer);
  if (joined_.empty()) outside_address_.clear();
}

void Service::deliver(rendezvous::Delivery delivery) {
  if (auto* start = std::get_if<rendezvous::Start>(&delivery.message)) {
    start->coordinator_address = outside_address_;
  }
  const auto line = std::make_shared<const std::string>(encode(delivery.message));
  for (const rendezvous::NodeId& node : delivery.to) {
    if (const auto peer = joined_.find(node); peer != joined_.end()) peer->second->connection->send(line);
  }
}

}  // namespace dtrain::job
