#include "dtrain/launcher/os/listener.hpp"

#include <sys/socket.h>

namespace dtrain::os {

Listener::Listener(boost::asio::io_context& io, UniqueFd socket, std::function<void(UniqueFd)> on_connection)
    : socket_(io, std::move(socket)), retry_(io), on_connection_(std::move(on_connection)) {
  watch();
}

void Listener::drain() {
  while (UniqueFd connection{::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    on_connection_(std::move(connection));
  }
}

void Listener::watch() {
  socket_.when_readable([this] {
    drain();
    // Out of descriptors, the socket stays readable, and watching it at once would spin.
    if (errno == EAGAIN) {
      watch();
    } else {
      retry_.set(0.1, [this] { watch(); });
    }
  });
}

}  // namespace dtrain::os
