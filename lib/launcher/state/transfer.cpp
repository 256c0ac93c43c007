#include "transfer.hpp"

#include <sys/socket.h>

#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/network.hpp"

namespace dtrain::state {
namespace {

constexpr int kThreads = 4;
constexpr size_t kRequestBytes = 256;
constexpr int kClientSilenceMs = 10'000;
/// A request may wait behind others, or for a folder on a slow disk.
constexpr int kServerSilenceMs = 60'000;

}  // namespace

PartServer::PartServer(Find find) : find_(std::move(find)), secret_(random_hex(32)), cancel_(make_cancel()) {
  boost::asio::io_context unused;
  for (auto& acceptor : os::listen_tcp(unused, {}, 0)) {
    port_ = acceptor.local_endpoint().port();
    acceptor.native_non_blocking(true);
    const int listener = listeners_.emplace_back(acceptor.release()).get();
    for (int count = 0; count < kThreads; ++count) threads_.emplace_back([=, this] { serve(listener); });
  }
}

PartServer::~PartServer() { cancel(cancel_); }

void PartServer::serve(int listener) try {
  for (;;) {
    wait_readable(listener, cancel_.get());
    UniqueFd client(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    if (client) answer({std::move(client), cancel_.get(), kClientSilenceMs});
  }
} catch (const std::exception&) {
  return;
}

void PartServer::answer(Connection client) try {
  const std::string request = client.read_line(kRequestBytes);
  const auto fields = words(request);
  if (fields.size() != 3 || fields[0] != secret_) return;
  const auto commit = Commit::parse(fields[1]);
  const auto part = Part::parse(fields[2]);
  const std::shared_ptr<Buffer> buffer = commit && part ? find_(*commit, *part) : nullptr;
  if (!buffer) return;
  client.write_number(buffer->size());
  client.write(buffer->read().text());
} catch (const Error&) {
  return;  // The node that asked will say so.
}

std::shared_ptr<Buffer> fetch(const NodeInfo& node, const Commit& commit, const Part& part, int cancel,
                              const std::function<std::shared_ptr<Buffer>(uint64_t)>& take) {
  Connection server = Connection::dial({node.host, node.port}, cancel, kServerSilenceMs);
  server.write(fmt::format("{} {} {}\n", node.secret, commit.name(), part.file_name()));
  std::shared_ptr<Buffer> buffer = take(server.read_number());
  server.read(buffer->write().bytes());
  return buffer;
}

}  // namespace dtrain::state
