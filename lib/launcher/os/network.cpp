#include "dtrain/launcher/os/network.hpp"

#include <ifaddrs.h>

#include <cstring>
#include <set>

#include <boost/asio/ip/v6_only.hpp>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/common/unique_fd.hpp"
#include "dtrain/launcher/os/processes.hpp"

namespace dtrain::os {
namespace {

namespace ip = boost::asio::ip;
using ip::tcp;

std::optional<Address> parse_address(const std::string& text) {
  boost::system::error_code error;
  const Address address = ip::make_address(text, error);
  return error ? std::nullopt : std::optional(address);
}

/// The kernel's names for the sockets that are bound to a port, as /proc/PID/fd shows them.
std::set<std::string> sockets_on(uint16_t port) {
  constexpr size_t kInode = 9;
  const std::string suffix = fmt::format(":{:04X}", port);
  std::set<std::string> sockets;
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    const std::string rows = read_file(table).value_or("");
    for (const std::string_view row : split(rows, '\n')) {
      const auto fields = words(row);
      if (fields.size() > kInode && fields[1].ends_with(suffix)) {
        sockets.insert(fmt::format("socket:[{}]", fields[kInode]));
      }
    }
  }
  return sockets;
}

tcp::acceptor listen_on(boost::asio::io_context& io, const tcp::endpoint& endpoint) {
  tcp::acceptor acceptor(io, endpoint.protocol());
  acceptor.set_option(tcp::acceptor::reuse_address(true));
  if (endpoint.address().is_v6()) acceptor.set_option(ip::v6_only(!endpoint.address().is_unspecified()));
  acceptor.bind(endpoint);
  acceptor.listen(std::numeric_limits<int>::max());  // The kernel cuts this to the most that it allows.
  return acceptor;
}

}  // namespace

std::vector<Address> resolve(const std::string& host) {
  if (host == "localhost") return {ip::address_v4::loopback()};
  if (const auto address = parse_address(host)) return {*address};
  boost::asio::io_context io;
  boost::system::error_code ignored;
  std::vector<Address> addresses;
  for (const auto& entry : tcp::resolver(io).resolve(host, "0", tcp::resolver::numeric_service, ignored)) {
    addresses.push_back(entry.endpoint().address());
  }
  return addresses;
}

bool is_numeric(const std::string& host) { return host == "localhost" || parse_address(host); }

bool names_loopback(const std::string& host) {
  const auto address = parse_address(host);
  return host == "localhost" || (address && address->is_loopback());
}

bool is_local(const Address& address) {
  const tcp::endpoint endpoint(address, 0);
  const UniqueFd socket(::socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
  return ::bind(socket.get(), endpoint.data(), endpoint.size()) == 0;
}

Address unmapped(const Address& address) {
  if (address.is_v4() || !address.to_v6().is_v4_mapped()) return address;
  return ip::make_address_v4(ip::v4_mapped, address.to_v6());
}

std::optional<std::string> interface_of(const Address& address) {
  if (address.is_loopback()) return "lo";
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, ::freeifaddrs);
  tcp::endpoint candidate(address, 0);
  const sa_family_t family = candidate.data()->sa_family;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
    std::memcpy(candidate.data(), entry->ifa_addr, candidate.size());
    if (candidate.address() == address) return entry->ifa_name;
  }
  return std::nullopt;
}

std::vector<tcp::acceptor> listen_tcp(boost::asio::io_context& io, std::vector<Address> addresses,
                                      uint16_t port) {
  if (addresses.empty() || std::ranges::any_of(addresses, &Address::is_unspecified)) {
    addresses = {is_local(ip::address_v6::any()) ? Address(ip::address_v6::any()) : ip::address_v4::any()};
  }
  std::vector<tcp::acceptor> acceptors;
  for (const Address& address : std::set(addresses.begin(), addresses.end())) {
    try {
      acceptors.push_back(listen_on(io, {address, port}));
      port = acceptors.back().local_endpoint().port();
    } catch (const boost::system::system_error& error) {
      if (error.code() == boost::asio::error::address_in_use) return {};
      throw Error("cannot listen on {}: {}. Choose another address or port.",
                  Endpoint{address.to_string(), port}.text(), error.code().message());
    }
  }
  return acceptors;
}

std::string port_holder(uint16_t port) {
  const auto sockets = sockets_on(port);
  for (const Process& process : all_processes()) {
    std::error_code error;
    for (std::filesystem::directory_iterator fd(fmt::format("/proc/{}/fd", process.pid), error), end;
         !error && fd != end; fd.increment(error)) {
      std::error_code ignored;
      if (sockets.contains(read_symlink(fd->path(), ignored))) return describe(process);
    }
  }
  return "a process of another user or container";
}

}  // namespace dtrain::os
