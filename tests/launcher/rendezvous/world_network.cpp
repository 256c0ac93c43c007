// TCP between the simulated processes, with the heartbeats that job::ControlConnection sends over it.

#include <fmt/format.h>

#include "world.hpp"

namespace dtrain::rendezvous {
namespace {

using Shared = std::shared_ptr<Connection>;

constexpr int kConnectTries = 3;

}  // namespace

bool World::passes(int from, int to) const {
  const auto found = blocks_.find({from, to});
  return from == to || found == blocks_.end() || found->second == 0;
}

void World::block(int from, int to, int change) {
  blocks_[{from, to}] += change;
  if (!passes(from, to)) return;
  std::erase_if(connections_, [](const auto& weak) { return weak.expired(); });
  for (const auto& weak : connections_) {
    for (const int end : {0, 1}) {
      // Each side sends again when its own timer says.
      after(between(0, 1), [this, end, connection = weak.lock()] { flow(connection, end); });
    }
  }
}

void World::dial(Process& process, const Dial& order, int tries) {
  const auto end_with = [this, &process, id = order.connection](Closure closure) {
    tell(process, [=, this, &process] {
      if (process.dialled.erase(id) > 0) process.participant->link(now).on_closed(id, closure, "no luck");
    });
  };
  after(tries == 0 ? latency() : 1, [=, this, &process] {
    if (process.gone() || !process.dialled.contains(order.connection)) return;
    const std::string address =
        order.address.empty() ? address_of(setup.has_store ? kServer : 0, kEndpointPort) : order.address;
    const int machine = std::stoi(address.substr(1));
    const auto listener = std::ranges::find_if(processes, [&](const Process& each) {
      return each.port != 0 && address_of(each.machine, each.port) == address;
    });
    const bool found = listener != processes.end();
    const bool answers = linked(process.machine, machine) && process.state == Process::State::kRunning &&
                         (!found || listener->state == Process::State::kRunning);
    if (!answers) {
      return tries == kConnectTries ? end_with(Closure::kBroken) : dial(process, order, tries + 1);
    }
    if (!found) return end_with(Closure::kNoListener);

    const auto connection =
        std::make_shared<Connection>(Connection{{{{&process}, {&*listener}}}, order.connection});
    connections_.push_back(connection);
    process.dialled[order.connection] = connection;
    std::erase_if(listener->accepted, [](const Shared& each) { return !each->ends[1].open; });
    listener->accepted.push_back(connection);
    after(setup.rules.beat_seconds(), [this, connection] { beat(connection, 0); });
    tell(process, [&] {
      process.participant->link(now).on_open(order.connection);
      process.participant->link(now).on_echo(order.connection, now);
    });
  });
}

void World::carry(const Shared& connection, int from, Event arrival) {
  auto& sent = connection->ends[from].sent;
  const double time = std::max(now + latency(), sent.empty() ? 0 : sent.back().first);
  sent.emplace_back(time, std::move(arrival));
  after(time - now + 1e-9, [this, connection, from] { flow(connection, from); });
}

void World::flow(const Shared& connection, int from) {
  auto& [sender, open, missed, sent] = connection->ends[from];
  Connection::End& receiver = connection->ends[1 - from];
  if (!passes(sender->machine, receiver.process->machine)) {
    // The kernel gives up on what a closed socket has yet to send, and leaves only its answer to the peer: a
    // reset.
    if (!open && sent.size() > 1) sent.erase(sent.begin(), sent.end() - 1);
    return;
  }
  while (!sent.empty() && sent.front().first <= now) {
    Event arrival = std::move(sent.front().second);
    sent.pop_front();
    tell(*receiver.process, [this, connection, from, arrival = std::move(arrival)] {
      Connection::End& end = connection->ends[1 - from];
      if (!end.open) return;
      if (std::exchange(end.missed_beats, 0) > Rules::kBeatsToSilence) {
        on_silence(*connection, 1 - from, false);
      }
      arrival();
    });
  }
}

void World::send_up(Process& process, Send order) {
  const auto found = process.dialled.find(order.connection);
  if (found == process.dialled.end()) return;
  carry(found->second, 0, [this, connection = found->second, message = std::move(order.message)] {
    on_up(connection, message);
  });
}

void World::on_up(const Shared& connection, Up message) {
  const Process& client = *connection->ends[0].process;
  Process& server = *connection->ends[1].process;
  if (auto* join = std::get_if<Join>(&message)) {
    if (client.machine != server.machine) join->address = address_of(client.machine, kEndpointPort);
    if (const Shared earlier = std::exchange(server.joined[join->node], connection)) close(earlier, 1);
    connection->node = join->node;
    after(setup.rules.beat_seconds(), [this, connection] { beat(connection, 1); });
  } else if (auto* rival = std::get_if<Announce>(&message); rival != nullptr && rival->address.empty()) {
    rival->address = address_of(client.machine, kEndpointPort);
  }
  if (setup.traces) {
    trace(fmt::format("  {} <- {} {}", server.name, client.name,
                      std::visit([](auto& m) { return m.kType; }, message)));
  }
  if (server.store) return server.store->coordinator().receive(connection->node, std::move(message), now);
  server.participant->link(now).receive_from(connection->node, std::move(message));
}

void World::send_down(Process& process, const Delivery& delivery) {
  for (const NodeId& node : delivery.to) {
    const auto found = process.joined.find(node);
    if (found == process.joined.end() || !found->second->ends[1].open) continue;
    carry(found->second, 1, [this, connection = found->second, message = delivery.message] {
      Process& client = *connection->ends[0].process;
      if (setup.traces) {
        trace(fmt::format("  {} <- {} {}", client.name, connection->ends[1].process->name,
                          std::visit([](auto& m) { return m.kType; }, message)));
      }
      client.participant->link(now).receive(connection->id, message);
    });
  }
}

void World::beat(const Shared& connection, int end) {
  Connection::End& own = connection->ends[end];
  if (!own.open) return;
  after(setup.rules.beat_seconds(), [this, connection, end] { beat(connection, end); });
  if (own.process->state != Process::State::kRunning) return;
  if (end == 0) {
    carry(connection, 0, [connection, sent = now] { connection->last_beat = sent; });
  } else {
    carry(connection, 1, [this, connection, echoed = connection->last_beat] {
      if (echoed != -kNever) {
        connection->ends[0].process->participant->link(now).on_echo(connection->id, echoed);
      }
    });
  }
  if (own.missed_beats++ == Rules::kBeatsToSilence) {
    tell(*own.process, [&] { on_silence(*connection, end, true); });
  }
}

void World::on_silence(const Connection& connection, int end, bool silent) const {
  Process& process = *connection.ends[end].process;
  if (end == 0) return process.participant->link(now).on_silence(connection.id, silent);
  if (Coordinator* coordinator = process.coordinator(now)) {
    silent ? coordinator->fell_silent(connection.node, now) : coordinator->heard_again(connection.node);
  }
}

void World::close(const Shared& connection, int end) {
  if (!connection || !std::exchange(connection->ends[end].open, false)) return;
  carry(connection, end, [this, connection, other = 1 - end] {
    connection->ends[other].open = false;
    Process& process = *connection->ends[other].process;
    if (other == 0) {
      process.dialled.erase(connection->id);
      process.participant->link(now).on_closed(connection->id, Closure::kByPeer, "it closed the connection");
    } else if (Coordinator* coordinator = process.coordinator(now)) {
      coordinator->disconnected(connection->node, now);
    }
  });
}

}  // namespace dtrain::rendezvous
