#pragma once

#include <optional>
#include <string>
#include <vector>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "dtrain/launcher/os/endpoint.hpp"

namespace dtrain::os {

using Address = boost::asio::ip::address;

/// Blocks on the name service, unless `host` is a number or "localhost". Empty if it does not resolve.
std::vector<Address> resolve(const std::string& host);

/// Whether resolve() answers without the name service.
bool is_numeric(const std::string& host);

/// Whether `host` can mean nothing but this machine's loopback. A host's own name may resolve to loopback
/// here and to its real address elsewhere, so it does not count.
bool names_loopback(const std::string& host);

bool is_local(const Address& address);

/// The same address, but IPv4 where an IPv6 socket shows an IPv4 one.
Address unmapped(const Address& address);

/// The name of the network interface that has this address.
std::optional<std::string> interface_of(const Address& address);

/// Listens on each address, all on one port; port 0 picks a free one. No address means all of the host's.
/// Returns nothing if the port is taken, and throws Error for any other failure.
std::vector<boost::asio::ip::tcp::acceptor> listen_tcp(boost::asio::io_context& io,
                                                       std::vector<Address> addresses, uint16_t port);

/// "python (pid 4121)", or as much as this user may know about who has the port.
std::string port_holder(uint16_t port);

}  // namespace dtrain::os
