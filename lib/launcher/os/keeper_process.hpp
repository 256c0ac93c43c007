#pragma once

#include <span>

#include "dtrain/launcher/os/keeper.hpp"

namespace dtrain::os {

/// What `ps` shows. It avoids "dtrain", so that killing the launcher by name spares the one who cleans up.
inline constexpr const char* kKeeperName = "job-keeper";

struct KeeperCommand {
  enum class Type { kSignalGroup, kSignalProcess, kSignalStrays, kKillAll, kRelease };
  Type type = Type::kKillAll;
  size_t child = 0;
  int signal = 0;
  pid_t process = 0;
};

/// The keeper's whole life, in a fresh fork. Reads KeeperCommands from `socket` and writes ChildEvents.
[[noreturn]] void run_keeper(int socket, std::span<const Launch> launches) noexcept;

}  // namespace dtrain::os
