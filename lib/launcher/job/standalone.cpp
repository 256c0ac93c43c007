#include "dtrain/launcher/job/standalone.hpp"

#include <csignal>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/environment.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/overloaded.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/launcher/job/endings_file.hpp"
#include "dtrain/launcher/os/background.hpp"
#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/network.hpp"
#include "dtrain/launcher/os/processes.hpp"
#include "dtrain/launcher/os/signals.hpp"
#include "dtrain/launcher/rendezvous/coordinator_host.hpp"
#include "service.hpp"

namespace dtrain::job {
namespace {

using namespace rendezvous;

/// Ties a rendezvous::CoordinatorHost that has no node of its own to the clock, the port and the file of
/// endings.
class Standalone {
 public:
  Standalone(boost::asio::io_context& io, std::vector<boost::asio::ip::tcp::acceptor> acceptors)
      : io_(io),
        out_{{.now = monotonic_seconds()}},
        host_(out_, {.id = random_hex(16), .endings = read_endings(load_endings())}, nullptr,
              /*records_all=*/false),
        service_(io, variable("DTRAIN_TOKEN"), store::Access::kAnyone,
                 {[this](const NodeId& node, Up message) {
                    coordinator()->receive(node, std::move(message), monotonic_seconds());
                  },
                  [this] { return coordinator(); }}),
        timer_(io),
        disk_(io) {
    service_.listen(std::move(acceptors));
  }

 private:
  Coordinator* coordinator() {
    if (!std::exchange(scheduled_, true)) os::post(io_, [this] { advance(); });
    return &host_.coordinator();
  }

  void advance() {
    scheduled_ = false;
    out_.now = monotonic_seconds();
    out_.wake = kNever;
    host_.advance();
    if (host_.job_is_over()) host_.serve_next_job(random_hex(16));
    for (Action& action : std::exchange(out_.actions, {})) {
      std::visit(Overloaded{[this](Delivery& delivery) { service_.deliver(std::move(delivery)); },
                            [this](ResetStore&) { service_.reset_store(); },
                            [this](WriteEnding& order) { disk_.run([order] { save_ending(order.ending); }); },
                            [](auto&) {}},  // The rest is for etcd.
                 std::get<NetworkAction>(action));
    }
    if (out_.wake == kNever) return timer_.cancel();
    timer_.set(out_.wake - monotonic_seconds(), [this] { advance(); });
  }

  boost::asio::io_context& io_;
  Outbox out_;
  CoordinatorHost host_;
  Service service_;
  os::Timer timer_;
  os::Background disk_;
  bool scheduled_ = false;
};

}  // namespace

void serve_until_stopped(const os::Endpoint& endpoint) {
  os::raise_descriptor_limit();
  boost::asio::io_context io(1);
  os::Signals signals(io, {SIGTERM, SIGINT}, [&io](int) { io.stop(); });

  const auto addresses = endpoint.host.empty() ? std::vector<os::Address>() : os::resolve(endpoint.host);
  if (addresses.empty() && !endpoint.host.empty()) {
    throw UsageError("--host {}: the name does not resolve", endpoint.host);
  }
  auto acceptors = os::listen_tcp(io, addresses, endpoint.port);
  if (acceptors.empty()) {
    throw Error("cannot listen on port {}: it is in use by {}. Choose another.", endpoint.port,
                os::port_holder(endpoint.port));
  }
  const auto bound = acceptors.front().local_endpoint();
  Standalone coordinator(io, std::move(acceptors));
  log::info("listening on {}", os::Endpoint{bound.address().to_string(), bound.port()}.text());
  io.run();
}

}  // namespace dtrain::job
