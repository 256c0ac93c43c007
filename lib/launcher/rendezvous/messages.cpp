#include "dtrain/launcher/rendezvous/messages.hpp"

#include "dtrain/common/json.hpp"

namespace dtrain::report {

DTRAIN_JSON(RankTiming, rank, step_seconds, in_flight, weight, cpu_wait, on_gpu, gpu_use, throttled_by)

}  // namespace dtrain::report

namespace dtrain::rendezvous {
namespace {

/// A node looks for its launch's end only until its join timeout, so the latest few are enough.
constexpr ptrdiff_t kMostEndings = 256;

/// Of etcd's ledger, and of the endings in etcd and in the state folder.
constexpr int kFormat = 1;

std::string stored_form(nlohmann::json record) {
  record["format"] = kFormat;
  return dump_json(record);
}

template <typename T>
T parsed_or_empty(std::string_view text, const char* pointer) try {
  if (text.empty()) return {};
  const auto record = parse_json(text);
  return record.at("format") == kFormat ? record.at(nlohmann::json::json_pointer(pointer)).get<T>() : T();
} catch (const nlohmann::json::exception&) {
  return {};
}

}  // namespace

DTRAIN_JSON(Rules, job_id, min_nodes, max_nodes, fixed_ranks, max_restarts, join_timeout, replacement_timeout,
            last_call, silence, hang_warning, hang_timeout, stall_timeout, max_backoff)
DTRAIN_JSON(CommandDigest::Word, label, digest)
DTRAIN_JSON(CommandDigest, words)
DTRAIN_JSON(Verdict, outcome, exit_code, reason)
DTRAIN_JSON(Strike, kind, host, node, seconds)
DTRAIN_JSON(JobState, launch, command, host_command, term, address, attempts, restarts, nodes, host_trains,
            sequel, verdict, strikes, seconds)
DTRAIN_JSON(Ending, launch, job_id, term, attempts, verdict, recorded)
DTRAIN_JSON(Join, node, rules, host, node_rank, workers, role, command, obstacle, job, last_attempt,
            last_node_rank, listens, busy, done)
DTRAIN_JSON(Ready, unhealthy, last_attempt)
DTRAIN_JSON(Observed, attempt, phase, survey, evidence)
DTRAIN_JSON(Stalled, attempt, seconds)
DTRAIN_JSON(Quiet, attempt, seconds, longest_pause)
DTRAIN_JSON(LongWait, seconds, stalled, cause)
DTRAIN_JSON(Leave, signal, preempted, whole_job, in_step)
DTRAIN_JSON(Timings, attempt, machine, ranks)
DTRAIN_JSON(Profiled, attempt, rank, profile)
DTRAIN_JSON(Stragglers, attempt, ranks)
DTRAIN_JSON(Query, id, stacks, profile_seconds)
DTRAIN_JSON(PortOpen, address)
DTRAIN_JSON(LinksTested, reached)
DTRAIN_JSON(Announce, job_id, term, address)
DTRAIN_JSON(Refused, reason)
DTRAIN_JSON(Update, job, successor, next_in_line, can_shrink, leaving)
DTRAIN_JSON(Welcome, standing, rules, update, concluded, coordinator, own_process, address)
DTRAIN_JSON(Notice, text)
DTRAIN_JSON(Assignment, host, node_rank, first_rank, workers)
DTRAIN_JSON(Start, launch, attempt, restarts, nodes, seconds, assignment, world_size, first_role_rank,
            role_size, coordinator_assignment, coordinator_address)
DTRAIN_JSON(Survey, id, sample, keep)
DTRAIN_JSON(Stop, may_go_on, reason, culprits, cause, note)
DTRAIN_JSON(TestLinks, addresses)
DTRAIN_JSON(Ended, attempt, say_ready)
DTRAIN_JSON(Answer, id, nodes, profiles)
DTRAIN_JSON(Handover, address, in_order, cause)

std::string write_state(const JobState& state) { return stored_form(state); }
JobState read_state(std::string_view text) { return parsed_or_empty<JobState>(text, ""); }
std::vector<Ending> read_endings(std::string_view text) {
  return parsed_or_empty<std::vector<Ending>>(text, "/endings");
}

const Ending* find_ending(const std::vector<Ending>& endings, const std::string& launch) {
  const auto found = std::ranges::find(endings, launch, &Ending::launch);
  return found != endings.end() ? &*found : nullptr;
}

void keep_latest(std::vector<Ending>& endings) {
  endings.erase(endings.begin(), endings.end() - std::min(std::ssize(endings), kMostEndings));
}

std::string add_ending(std::string_view text, const Ending& ending) {
  std::vector<Ending> endings = read_endings(text);
  if (find_ending(endings, ending.launch) != nullptr) return std::string(text);
  endings.emplace_back(ending).recorded = true;
  keep_latest(endings);
  return stored_form({{"endings", endings}});
}

report::NodeEvidence Assignment::blank_evidence() const {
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
