#include "dtrain/launcher/os/socket_owner.hpp"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include <array>
#include <cstring>

#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/network.hpp"

namespace dtrain::os {
namespace {

using boost::asio::ip::tcp;

/// A socket that no process has open has no inode, and shows as root's.
struct Owner {
  uid_t user = 0;
  uint64_t inode = 0;
};

std::array<uint32_t, 4> words_of(const Address& address) {
  std::array<uint32_t, 4> words{};
  if (address.is_v4()) {
    words[0] = htonl(address.to_v4().to_uint());
  } else {
    std::memcpy(words.data(), address.to_v6().to_bytes().data(), sizeof words);
  }
  return words;
}

/// Nothing if the kernel has no answer, as one without sock_diag never has.
std::optional<Owner> ask_kernel(const tcp::endpoint& own, const tcp::endpoint& peer) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {
      .nlmsg_len = sizeof request, .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST};
  request.body = {.sdiag_family = static_cast<uint8_t>(peer.protocol().family()),
                  .sdiag_protocol = IPPROTO_TCP,
                  .idiag_states = ~0U,
                  .id = {.idiag_sport = htons(peer.port()),
                         .idiag_dport = htons(own.port()),
                         .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
  std::ranges::copy(words_of(peer.address()), request.body.id.idiag_src);
  std::ranges::copy(words_of(own.address()), request.body.id.idiag_dst);

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const UniqueFd kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG));
  const bool answered = ::send(kernel.get(), &request, sizeof request, 0) > 0 &&
                        ::recv(kernel.get(), &reply, sizeof reply, 0) == sizeof reply &&
                        reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
  // Failing the connection, the kernel gives a socket that listens on the peer's port.
  if (!answered || reply.body.id.idiag_dport != htons(own.port())) return std::nullopt;
  return Owner{reply.body.idiag_uid, reply.body.idiag_inode};
}

/// The same from /proc, which takes time in proportion to the host's sockets. gVisor has only this.
Owner search_tables(const tcp::endpoint& own, const tcp::endpoint& peer) {
  constexpr size_t kUser = 7;
  constexpr size_t kInode = 9;
  const auto is = [](std::string_view field, const tcp::endpoint& end) {
    const auto words = words_of(end.address());
    if (end.address().is_v6()) return field == fmt::format("{:08X}:{:04X}", fmt::join(words, ""), end.port());
    const std::string plain = fmt::format("{:08X}:{:04X}", words[0], end.port());
    return field == plain || field == fmt::format("{:024X}{}", htonl(0xffff), plain);
  };
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    const std::string rows = read_file(table).value_or("");
    for (const std::string_view row : split(rows, '\n')) {
      const auto fields = words(row);
      if (fields.size() > kInode && is(fields[1], peer) && is(fields[2], own)) {
        return {parse_number<uid_t>(fields[kUser]).value_or(-1),
                parse_number<uint64_t>(fields[kInode]).value_or(0)};
      }
    }
  }
  return {};
}

}  // namespace

std::optional<uid_t> peer_user(int socket) {
  std::array<tcp::endpoint, 2> ends;
  for (size_t index = 0; const auto name_of : {::getsockname, ::getpeername}) {
    tcp::endpoint& end = ends.at(index++);
    auto size = static_cast<socklen_t>(end.capacity());
    if (name_of(socket, end.data(), &size) != 0) return std::nullopt;
    end.address(unmapped(end.address()));
  }
  std::optional<Owner> owner = ask_kernel(ends[0], ends[1]);
  if (!owner) owner = search_tables(ends[0], ends[1]);
  return owner->inode != 0 ? std::optional(owner->user) : std::nullopt;
}

}  // namespace dtrain::os
