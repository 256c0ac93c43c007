// Load for tests/bench/bench_store.py: many clients of any TCPStore server, on one thread.
// usage: store_load PORT start|barrier|operations COUNT     prints rows of "SECONDS NAME"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/unique_fd.hpp"
#include "wire.hpp"

namespace dtrain::store {
namespace {

using namespace wire;
using Clients = std::vector<UniqueFd>;

const std::string kReleased(1, '\0');

void send(const UniqueFd& client, std::string_view request) {
  if (!write_all(client.get(), request)) throw Error("cannot send: {}", error_text());
}

std::string_view receive(const UniqueFd& client, size_t count) {
  static std::string reply;
  reply.resize(count);
  if (std::cmp_not_equal(::recv(client.get(), reply.data(), count, MSG_WAITALL), count)) {
    throw Error("no reply");
  }
  return reply;
}

void expect(const UniqueFd& client, std::string_view reply) {
  if (receive(client, reply.size()) != reply) throw Error("wrong reply");
}

/// Connects as PyTorch's client does, as many at a time as a listening socket is sure to queue.
Clients connect(int port, size_t count) {
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int on = 1;
  const linger at_once{.l_onoff = 1, .l_linger = 0};  // Or else the rounds would use up the ports.
  Clients clients;
  for (size_t greeted = 0; greeted < count;) {
    while (clients.size() < std::min(count, greeted + 1024)) {
      const UniqueFd& client = clients.emplace_back(::socket(AF_INET, SOCK_STREAM, 0));
      ::setsockopt(client.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      ::setsockopt(client.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
      if (::connect(client.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
        throw Error("cannot connect: {}", error_text());
      }
      send(client, hello() + ping());
    }
    while (greeted < clients.size()) expect(clients[greeted++], "ping");
  }
  return clients;
}

void pass_barrier(const Clients& clients) {
  const std::string request = barrier("/barrier", std::ssize(clients));
  for (const UniqueFd& client : clients) send(client, request);
  for (const UniqueFd& client : clients) expect(client, kReleased);
}

/// Each client counts itself in, publishes an address, and reads the next one's.
void exchange_keys(const Clients& clients) {
  const std::string address(150, 'a');
  const auto key = [&](size_t rank) {
    return fmt::format("/default_pg/0//cpu//0/{}", rank % clients.size());
  };
  for (const UniqueFd& client : clients) send(client, add("init/", 1));
  for (size_t rank = 0; rank < clients.size(); ++rank) {
    receive(clients[rank], sizeof(int64_t));
    send(clients[rank], set(key(rank), address) + wait(key(rank + 1)));
  }
  for (size_t rank = 0; rank < clients.size(); ++rank) {
    expect(clients[rank], kReleased);
    send(clients[rank], get(key(rank + 1)));
  }
  for (const UniqueFd& client : clients) expect(client, str(address));
}

template <typename Work>
void measure(std::string_view name, size_t repeats, Work work) {
  const auto start = std::chrono::steady_clock::now();
  for (size_t count = 0; count < repeats; ++count) work();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  fmt::print("{} {}\n", seconds.count() / static_cast<double>(repeats), name);
}

/// One client, one request at a time. An operation that has no reply is followed by one that has.
void measure_operations(int port, size_t repeats) {
  const Clients clients = connect(port, 1);
  const auto row = [&](std::string_view name, const std::string& request, size_t reply_bytes) {
    measure(name, request.size() + reply_bytes > 100'000 ? repeats / 20 : repeats, [&] {
      send(clients[0], request);
      receive(clients[0], reply_bytes);
    });
  };
  const std::string value(100, 'v');
  std::string keys = i64(64);
  std::string pairs = i64(64);
  for (int index = 0; index < 64; ++index) {
    keys += str(fmt::format("/key/{:02}", index));
    pairs += str(fmt::format("/key/{:02}", index)) + str(value);
  }
  row("ping", ping(), 4);
  row("multi_set of 64", op(Op::kMultiSet) + pairs + ping(), 4);
  row("multi_get of 64", op(Op::kMultiGet) + keys, 64 * 108);
  row("list_keys", op(Op::kListKeys), 8 + 64 * 15);
  row("set", set("k", value) + ping(), 4);
  row("get", get("k"), 108);
  row("add", add("n", 1), 8);
  row("compare_set", op(Op::kCompareSet) + str("k") + str(value) + str(value), 108);
  row("check", op(Op::kCheck) + i64(1) + str("k"), 1);
  row("wait", wait("k"), 1);
  row("wait and cancel", wait("absent") + op(Op::kCancelWait), 1);
  row("num_keys", op(Op::kNumKeys), 8);
  row("append and delete", op(Op::kAppend) + str("a") + str(value) + op(Op::kDelete) + str("a"), 8);
  row("queue push and pop", op(Op::kQueuePush) + str("q") + str(value) + op(Op::kQueuePop) + str("q"), 116);
  row("queue_len", op(Op::kQueueLength) + str("q"), 8);
  row("barrier", barrier("b", 1), 1);
  row("set of 1 MiB", set("big", std::string(1 << 20, 'v')) + ping(), 4);
  row("get of 1 MiB", get("big"), 8 + (1 << 20));
}

void run(int port, std::string_view work, size_t count) {
  Clients clients;
  if (work == "operations") {
    measure_operations(port, count);
  } else if (work == "barrier") {
    clients = connect(port, count);
    measure(work, 1, [&] { pass_barrier(clients); });
  } else {
    measure(work, 1, [&] {
      clients = connect(port, count);
      exchange_keys(clients);
      pass_barrier(clients);
    });
  }
}

}  // namespace
}  // namespace dtrain::store

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  dtrain::store::run(std::stoi(argv[1]), argv[2], std::stoul(argv[3]));
}
