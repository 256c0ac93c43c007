#pragma once

#include <optional>
#include <string>
#include <vector>

#include "connection.hpp"
#include "dtrain/launcher/state/server.hpp"

namespace dtrain::state {

/// An all-gather between the launchers of an attempt, through the coordinator's store.
class Exchange {
 public:
  /// A job of one node needs no store.
  Exchange(const Membership& membership, int cancel);

  /// Takes this node's line, and returns every node's, by node rank. Throws as Connection does.
  std::vector<std::string> gather(const std::string& line);

 private:
  int node_;
  int nodes_;
  int round_ = 0;
  std::optional<Connection> store_;
};

}  // namespace dtrain::state
