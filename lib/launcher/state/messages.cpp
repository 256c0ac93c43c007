#include "messages.hpp"

#include "dtrain/common/json.hpp"

namespace dtrain::state {

DTRAIN_JSON(Commit, step, tag)
DTRAIN_JSON(Holding, commit, ranks, own, shared, was_whole)
DTRAIN_JSON(Timing, step, pause_seconds, background_seconds, step_seconds, restarts_per_second)
DTRAIN_JSON(NodeInfo, host, port, secret, first_rank, workers, holdings, timing)
DTRAIN_JSON(Result, timing, whole, refused, digest, alike, final, wants_write, writing, written)

std::string encode(const NodeInfo& node_info) { return to_json_line(std::variant<NodeInfo>(node_info)); }
std::string encode(const Result& result) { return to_json_line(std::variant<Result>(result)); }

NodeInfo decode_node_info(std::string_view line) {
  return std::get<0>(require_json_line<std::variant<NodeInfo>>(line));
}
Result decode_result(std::string_view line) {
  return std::get<0>(require_json_line<std::variant<Result>>(line));
}

}  // namespace dtrain::state
