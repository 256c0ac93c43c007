#include "dtrain/launcher/rendezvous/messages.hpp"

#include "dtrain/common/json.hpp"

namespace dtrain::rendezvous {

DTRAIN_JSON_DECLARED(Past, launch, attempts, restarts, nodes, seconds)
DTRAIN_JSON(Rules, job_id, min_nodes, max_nodes, fixed_ranks, max_restarts, join_timeout, last_call, silence,
            hang_warning, hang_timeout, max_backoff)
DTRAIN_JSON(Join, node, rules, host, node_rank, workers, role)
DTRAIN_JSON(Ready, unhealthy, past, last_node_rank, last_attempt)
DTRAIN_JSON(Observed, attempt, stage, survey, evidence)
DTRAIN_JSON(Stalled, attempt, seconds)
DTRAIN_JSON(Leave, signal, preempted, whole_job)
DTRAIN_JSON(Query, id, stacks)
DTRAIN_JSON(Refused, reason)
DTRAIN_JSON(Welcome, member, rules, concluded, coordinator, own_process)
DTRAIN_JSON(Notice, text)
DTRAIN_JSON(Seat, host, node_rank, first_rank, workers)
DTRAIN_JSON(Start, job, seat, world_size, first_role_rank, role_size, coordinator_seat, coordinator_address)
DTRAIN_JSON(Survey, id, sample, keep)
DTRAIN_JSON(Stop, may_go_on, reason, culprits)
DTRAIN_JSON(Ended, attempt, restarts, say_ready)
DTRAIN_JSON(Verdict, outcome, exit_code, reason)
DTRAIN_JSON(Answer, id, nodes)
DTRAIN_JSON(Handover, successor, address)

report::NodeEvidence Seat::blank_evidence() const {
  report::NodeEvidence node{.host = host, .node_rank = node_rank};
  for (int local = 0; local < workers; ++local) {
    node.ranks.push_back({.rank = first_rank + local, .local_rank = local});
  }
  return node;
}

std::string encode(const Up& message) { return to_json_line(message); }
std::string encode(const Down& message) { return to_json_line(message); }

std::optional<Up> decode_up(std::string_view line) { return from_json_line<Up>(line); }
std::optional<Down> decode_down(std::string_view line) { return from_json_line<Down>(line); }

}  // namespace dtrain::rendezvous
