#pragma once

#include <sys/socket.h>

#include <filesystem>

#include "dtrain/common/unique_fd.hpp"

namespace dtrain {

/// Unix sockets. A name that starts with `@` is abstract; a path may be of any length.
/// Both return an empty descriptor, with errno set, on failure.
UniqueFd listen_unix(const std::filesystem::path& name);
UniqueFd connect_unix(const std::filesystem::path& name);

/// Who is at the other end of a Unix socket.
ucred peer_credentials(int socket);

}  // namespace dtrain
