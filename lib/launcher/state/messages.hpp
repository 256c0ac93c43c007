#pragma once

// What launchers tell each other, as JSON lines.

#include <string>
#include <vector>

#include "commit_schedule.hpp"
#include "dtrain/common/kept_state.hpp"
#include "parts.hpp"

namespace dtrain::state {

/// What a node tells the others when its workers have connected.
struct NodeInfo {
  static constexpr auto kType = "node-info";
  std::string host;
  uint16_t port = 0;
  std::string secret;  ///< Which a node must show to fetch parts.
  int first_rank = 0;
  int workers = 0;
  std::vector<Holding> holdings;
  Timing timing;  ///< Of the last commit, if this node had the same place then. Otherwise zeros.
};

/// What a node tells the others twice in a round: when its workers have answered, and when it has mirrored.
struct Result {
  static constexpr auto kType = "result";
  Timing timing;
  bool whole = false;  ///< It has all its workers' parts, of `timing.step`.
  bool refused = false;
  std::string digest;
  bool alike = true;         ///< All its workers gave that digest.
  bool final = false;        ///< All its workers have made their last commit.
  bool wants_write = false;  ///< It is time to write the folder.
  bool writing = false;
  std::string written;  ///< The last commit of which it has written all it has.
};

std::string encode(const NodeInfo& node_info);
std::string encode(const Result& result);

/// These throw Error.
NodeInfo decode_node_info(std::string_view line);
Result decode_result(std::string_view line);

}  // namespace dtrain::state
