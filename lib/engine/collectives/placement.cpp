#include "dtrain/engine/collectives/placement.hpp"

#include "dtrain/common/environment.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/config/options.hpp"

namespace dtrain::engine {
namespace {

int whole_variable(const char* name, std::optional<int> fallback) {
  const std::string text = variable(name);
  if (text.empty() && fallback) return *fallback;
  const int value = parse_number<int>(text).value_or(-1);
  if (value < 0) {
    throw UsageError("{} should be a whole number, not {:?}; start workers with dtrain launch", name, text);
  }
  return value;
}

}  // namespace

Placement Placement::from_environment() {
  if (variable("RANK").empty()) return {};
  Placement placement{
      .rank = whole_variable("RANK", kRequired),
      .size = whole_variable("WORLD_SIZE", kRequired),
      .local_rank = whole_variable("LOCAL_RANK", 0),
      .node = whole_variable("GROUP_RANK", 0),
      .store_host = variable("MASTER_ADDR"),
      .attempt = whole_variable("DTRAIN_ATTEMPT", whole_variable("TORCHELASTIC_RESTART_COUNT", 0)),
      .launch = variable("DTRAIN_JOB")};
  if (placement.rank >= placement.size) {
    throw UsageError("RANK is {}, but WORLD_SIZE only {}", placement.rank, placement.size);
  }
  if (placement.size > 1) placement.store_port = whole_variable("MASTER_PORT", kRequired);
  placement.hosts_store = placement.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  return placement;
}

}  // namespace dtrain::engine
