#pragma once

#include <sys/types.h>

#include <optional>

namespace dtrain::os {

/// The user who has the other end of a TCP connection open. Nothing if that end is on another host or in
/// another network namespace, or has been closed.
std::optional<uid_t> peer_user(int socket);

}  // namespace dtrain::os
