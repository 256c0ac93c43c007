#include "worker_channel.hpp"

namespace dtrain::agent {
namespace {

constexpr size_t kLineBytes = 1 << 20;

}  // namespace

WorkerChannel::WorkerChannel(boost::asio::io_context& io, Handlers handlers)
    : io_(io),
      handlers_(std::move(handlers)),
      listener_(io, "a worker's channel", std::bind_front(&WorkerChannel::accept, this)) {}

void WorkerChannel::accept(UniqueFd socket, pid_t pid) {
  for (auto each = peers_.begin(); each != peers_.end();) (each++)->socket->drain();  // Keeps their order.
  const auto peer = peers_.insert(
      peers_.end(),
      {.pid = pid, .socket = std::make_shared<os::LineSocket>(io_, std::move(socket), kLineBytes)});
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
