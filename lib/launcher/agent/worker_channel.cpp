#include "dtrain/launcher/agent/worker_channel.hpp"

#include "dtrain/common/error.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/unix_socket.hpp"
#include "dtrain/launcher/os/host.hpp"

namespace dtrain::agent {
namespace {

constexpr size_t kLineBytes = 1 << 20;

UniqueFd listen_at(const std::string& address) {
  UniqueFd socket = listen_unix("@" + address);
  if (!socket) {
    throw Error("cannot open a worker's channel: {}. Raise the limit on open files (ulimit -n).",
                error_text());
  }
  return socket;
}

}  // namespace

WorkerChannel::WorkerChannel(boost::asio::io_context& io, Handlers handlers)
    : io_(io),
      handlers_(std::move(handlers)),
      address_("dtrain-" + random_hex(16)),
      listener_(io, listen_at(address_), [this](UniqueFd socket) { accept(std::move(socket)); }) {}

void WorkerChannel::accept(UniqueFd socket) {
  const ucred credentials = peer_credentials(socket.get());
  if (credentials.uid != ::geteuid()) return;  // Anyone can connect to an abstract socket.
  for (auto each = peers_.begin(); each != peers_.end();) (each++)->socket->drain();  // Keeps their order.
  const auto peer = peers_.insert(
      peers_.end(), {.pid = credentials.pid,
                     .socket = std::make_shared<os::LineSocket>(io_, std::move(socket), kLineBytes)});
  const auto on_line = [this, peer](std::string_view line) {
    if (!line.starts_with('{')) return handlers_.on_stack_line(line);
    auto message = channel::decode_up(line);
    if (!message) return;
    if (const auto* hello = std::get_if<channel::Hello>(&*message)) peer->hello = *hello;
    handlers_.on_message(std::move(*message), peer->pid);
  };
  peer->socket->start({on_line, [this, peer](int) { peers_.erase(peer); }});
  handlers_.on_attach();
}

void WorkerChannel::send(const channel::Down& message) {
  if (!peers_.empty()) peers_.back().socket->send(encode(message));
}

void WorkerChannel::drain() {
  listener_.drain();
  for (auto each = peers_.begin(); each != peers_.end();) (each++)->socket->drain();
}

}  // namespace dtrain::agent
