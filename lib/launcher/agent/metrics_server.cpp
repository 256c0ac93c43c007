#include "metrics_server.hpp"

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

#include "dtrain/common/error.hpp"
#include "dtrain/launcher/os/network.hpp"

namespace dtrain::agent {
namespace {

namespace http = boost::beast::http;
using boost::asio::ip::tcp;

constexpr double kExchangeSeconds = 5;
constexpr long kMostExchanges = 64;

using Metrics = std::shared_ptr<std::function<std::string()>>;

/// One request and its response. It lives for as long as one of them is under way.
class Exchange : public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(boost::asio::io_context& io, tcp::socket socket, Metrics metrics)
      : socket_(std::move(socket)), metrics_(std::move(metrics)), deadline_(io) {}

  void start() {
    deadline_.set(kExchangeSeconds, [this] { socket_.close(); });
    http::async_read(socket_, buffer_, request_, [self = shared_from_this()](auto error, size_t) {
      if (!error) self->respond();
    });
  }

 private:
  void respond() {
    response_.set(http::field::content_type, "text/plain; version=0.0.4");
    response_.keep_alive(false);
    response_.body() = request_.target() == "/metrics" ? (*metrics_)() : "ok\n";
    response_.prepare_payload();
    http::async_write(socket_, response_, [self = shared_from_this()](auto, size_t) {});
  }

  tcp::socket socket_;
  Metrics metrics_;
  os::Timer deadline_;
  boost::beast::flat_buffer buffer_;
  http::request<http::empty_body> request_;
  http::response<http::string_body> response_;
};

}  // namespace

MetricsServer::MetricsServer(boost::asio::io_context& io, uint16_t port,
                             std::function<std::string()> metrics) {
  auto acceptors = os::listen_tcp(io, {}, port);
  if (acceptors.empty()) {
    throw UsageError("cannot serve health checks and metrics on port {}: it is in use by {}. Choose another.",
                     port, os::port_holder(port));
  }
  const tcp protocol = acceptors.front().local_endpoint().protocol();
  listener_.emplace(
      io, UniqueFd(acceptors.front().release()),
      [&io, protocol, shared = std::make_shared<Metrics::element_type>(std::move(metrics))](UniqueFd socket) {
        if (shared.use_count() > kMostExchanges) return;
        std::make_shared<Exchange>(io, tcp::socket(io, protocol, socket.release()), shared)->start();
      });
}

}  // namespace dtrain::agent
