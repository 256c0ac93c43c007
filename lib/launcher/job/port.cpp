#include "port.hpp"

#include "dtrain/common/error.hpp"
#include "dtrain/launcher/os/host.hpp"

namespace dtrain::job {
namespace {

namespace ip = boost::asio::ip;
using Addresses = std::vector<os::Address>;

Addresses with_loopback(Addresses addresses, bool version_6) {
  addresses.emplace_back(ip::address_v4::loopback());
  if (version_6 && os::is_local(ip::address_v6::loopback())) {
    addresses.emplace_back(ip::address_v6::loopback());
  }
  return addresses;
}

/// Only loopback, unless other hosts or the user's own address call for more. None means all.
Addresses addresses_to_serve(const Settings& settings, Addresses named) {
  const auto on_loopback = [](const os::Endpoint& endpoint) { return os::names_loopback(endpoint.host); };
  if (settings.backend == Backend::kEtcd) {
    // If etcd is reached by loopback, so is the address that this launcher advertises.
    const bool here = settings.local_address.empty() && std::ranges::all_of(settings.endpoints, on_loopback);
    return here ? with_loopback({}, /*version_6=*/true) : Addresses();
  }
  // The first node is often given `localhost`, and only the others its real address.
  const os::Endpoint& endpoint = settings.endpoints.front();
  if (settings.rules.max_nodes > 1 || (settings.behind_service && !on_loopback(endpoint))) return {};
  std::erase_if(named, std::not_fn(os::is_local));
  if (named.empty()) {
    throw Error("cannot listen on {}: it is not an address of this host. Name one that is, or none.",
                endpoint.host);
  }
  return with_loopback(std::move(named), endpoint.host == "localhost");
}

/// Under the dynamic backend, a taken port usually means that another launcher on this host came first.
void refuse_unless_shared(const Settings& settings, uint16_t port) {
  const bool is_static = settings.backend == Backend::kStatic;
  const bool one_node = settings.rules.max_nodes == 1;
  if (!is_static && !one_node) return;
  const std::string holder = os::port_holder(port);
  if (!is_static && holder.starts_with("dtrain ")) return;
  const char* remedy = "Choose another port on all nodes.";
  if (one_node) {
    remedy = "Choose another port, or name none and dtrain picks a free one.";
  } else if (holder.starts_with("dtrain launch")) {
    remedy =
        "If that is this job, node rank 0 is a duplicate: give each node its own --node-rank. If not, "
        "choose another port.";
  }
  throw Error("cannot listen on port {}: it is in use by {}. {}", port, holder, remedy);
}

}  // namespace

bool owns_endpoint(const Settings& settings, const Addresses& resolved) {
  if (settings.backend == Backend::kStatic) return settings.node_rank == 0;
  // Being able to bind an address proves nothing on a host with ip_nonlocal_bind.
  const auto on_interface = [](const os::Address& address) { return os::interface_of(address).has_value(); };
  return settings.is_host.value_or(settings.endpoints.front().host == os::host_name() ||
                                   std::ranges::any_of(resolved, on_interface));
}

std::vector<ip::tcp::acceptor> open_port(boost::asio::io_context& io, const Settings& settings,
                                         const Addresses& resolved) {
  const uint16_t port = settings.backend == Backend::kEtcd ? 0 : settings.endpoints.front().port;
  auto acceptors = os::listen_tcp(io, addresses_to_serve(settings, resolved), port);
  if (acceptors.empty()) refuse_unless_shared(settings, port);
  return acceptors;
}

}  // namespace dtrain::job
