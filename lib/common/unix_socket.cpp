#include "dtrain/common/unix_socket.hpp"

#include <fcntl.h>
#include <sys/un.h>

#include <fmt/format.h>

namespace dtrain {
namespace {

UniqueFd open_unix(const std::filesystem::path& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  std::string text = name;
  UniqueFd folder;
  if (text.starts_with('@')) {
    text[0] = '\0';
  } else {  // An address holds 108 bytes, so reach the file through its folder's descriptor.
    folder.reset(::open(name.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (!folder) return {};
    text = fmt::format("/proc/self/fd/{}/{}", folder.get(), name.filename().native());
  }
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t size = offsetof(sockaddr_un, sun_path) + text.copy(address.sun_path, sizeof address.sun_path);
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket || attach(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0) return {};
  return socket;
}

}  // namespace

UniqueFd listen_unix(const std::filesystem::path& name) {
  UniqueFd socket = open_unix(name, ::bind);
  if (!socket || ::listen(socket.get(), SOMAXCONN) != 0) return {};
  return socket;
}

UniqueFd connect_unix(const std::filesystem::path& name) { return open_unix(name, ::connect); }

ucred peer_credentials(int socket) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1)};
  socklen_t size = sizeof peer;
  ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

}  // namespace dtrain
