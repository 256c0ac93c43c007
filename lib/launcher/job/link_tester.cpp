#include "dtrain/launcher/job/link_tester.hpp"

#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>

#include "dtrain/common/error.hpp"
#include "dtrain/launcher/os/network.hpp"
#include "dtrain/launcher/rendezvous/rules.hpp"

namespace dtrain::job {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kPayloadBytes = 32 << 10;
constexpr size_t kMostExchanges = 64;

}  // namespace

LinkTester::LinkTester(asio::io_context& io) : io_(io), timer_(io) {
  try {
    for (tcp::acceptor& acceptor : os::listen_tcp(io, {}, 0)) {
      const tcp::endpoint bound = acceptor.local_endpoint();
      port_ = bound.port();
      listener_.emplace(io, UniqueFd(acceptor.release()), [this, bound](UniqueFd socket) {
        if (exchanges_.size() < kMostExchanges) answer(tcp::socket(io_, bound.protocol(), socket.release()));
      });
    }
  } catch (const Error&) {
    port_ = 0;  // The node's links are then judged by its calls to others.
  }
}

void LinkTester::answer(tcp::socket socket) {
  Exchange& exchange = exchanges_.emplace_back(Exchange{std::move(socket), std::string(kPayloadBytes, '\0')});
  asio::async_read(exchange.socket, asio::buffer(exchange.bytes),
                   lifetime_.guard([&exchange](error_code error, size_t) {
                     if (!error) exchange.socket.send(asio::buffer("!", 1), 0, error);
                   }));
}

void LinkTester::test(const std::vector<std::string>& addresses,
                      std::function<void(std::vector<bool>)> on_tested) {
  on_tested_ = std::move(on_tested);
  reached_.assign(addresses.size(), false);
  for (size_t index = 0; index < addresses.size(); ++index) {
    const os::Endpoint endpoint = os::parse_endpoint(addresses[index], 0).value_or(os::Endpoint{});
    error_code malformed;
    const os::Address address = asio::ip::make_address(endpoint.host, malformed);
    if (!malformed) try_link(index, {address, endpoint.port});
  }
  timer_.set(pending_ > 0 ? rendezvous::kLinkSeconds : 0, [this] { conclude(); });
}

void LinkTester::try_link(size_t index, const tcp::endpoint& address) {
  ++pending_;
  Exchange& exchange = exchanges_.emplace_back(Exchange{tcp::socket(io_), std::string(kPayloadBytes, '\0')});
  const auto on_answer = lifetime_.guard([this, index](error_code error, size_t) {
    reached_[index] = !error;
    if (--pending_ == 0) conclude();
  });
  // After an error, each step fails at once in its turn.
  const auto on_sent = lifetime_.guard([&exchange, on_answer](error_code, size_t) {
    asio::async_read(exchange.socket, asio::buffer(exchange.bytes, 1), on_answer);
  });
  exchange.socket.async_connect(address, lifetime_.guard([&exchange, on_sent](error_code) {
    asio::async_write(exchange.socket, asio::buffer(exchange.bytes), on_sent);
  }));
}

void LinkTester::conclude() {
  if (const auto on_tested = std::exchange(on_tested_, nullptr)) on_tested(reached_);
}

}  // namespace dtrain::job
