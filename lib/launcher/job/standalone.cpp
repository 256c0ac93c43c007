#include "dtrain/launcher/job/standalone.hpp"

#include <csignal>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/launcher/job/service.hpp"
#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/network.hpp"
#include "dtrain/launcher/os/processes.hpp"
#include "dtrain/launcher/os/signals.hpp"

namespace dtrain::job {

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
  Service service(io, std::move(acceptors), variable("DTRAIN_TOKEN"));
  log::info("listening on {}", os::Endpoint{bound.address().to_string(), bound.port()}.text());
  io.run();
}

}  // namespace dtrain::job
