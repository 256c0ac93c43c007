#pragma once

// What nodes and their coordinator say to each other. docs/protocol.md has the rules that they keep.
//
// A node joins, says Ready, and is told to Start. It sends Observed whenever its workers change. An attempt
// closes with Ended, after which nodes say Ready again, or get the job's Ending.
//
// A connection delivers in order or not at all. After an outage the node joins again, and both sides repeat
// whatever still matters, so every message may come twice.

#include <csignal>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "dtrain/launcher/rendezvous/job_state.hpp"
#include "dtrain/launcher/report/diagnosis/profile.hpp"
#include "dtrain/launcher/report/diagnosis/slow_ranks.hpp"

namespace dtrain::rendezvous {

/// Opens every connection of a node, a repeated one too.
struct Join {
  static constexpr auto kType = "join";
  NodeId node;
  Rules rules;
  std::string host;
  std::optional<int> node_rank;
  int workers = 1;
  std::string role;
  CommandDigest command;
  std::string obstacle;  ///< Why it cannot run its program, if that is plain before trying.

  JobState job;
  std::optional<int> last_attempt;  ///< The latest that it had a part in.
  int last_node_rank = 0;
  bool listens = false;  ///< It holds the endpoint's port, to lead other nodes here.
  bool busy = false;     ///< It still has workers of that attempt.
  bool done = false;     ///< It has concluded that attempt, and could not take it up again.

  /// Where it would listen as the coordinator, filled in on arrival. Empty on the coordinator's own host.
  std::string address;
};

/// The node runs no workers and, unless it is leaving, could start some.
struct Ready {
  static constexpr auto kType = "ready";
  std::string unhealthy;                        ///< How its health check failed, if it did.
  std::optional<report::Attempt> last_attempt;  ///< Only for a coordinator that lacks it.
};

enum class WorkerPhase { kRunning, kSucceeded, kStopped };

/// All that the node knows of an attempt, so a repeat is harmless and the latest is enough.
struct Observed {
  static constexpr auto kType = "observed";
  int attempt = 0;
  WorkerPhase phase = WorkerPhase::kRunning;
  int survey = 0;  ///< The Survey that this answers, if any.
  report::NodeEvidence evidence;
};

/// One of the node's workers has waited this long for other ranks.
struct Stalled {
  static constexpr auto kType = "stalled";
  int attempt = 0;
  double seconds = 0;
};

/// None of the node's workers has stepped, communicated or printed for this long. It is repeated at each
/// check, and with 0 once they go on.
struct Quiet {
  static constexpr auto kType = "quiet";
  int attempt = 0;
  double seconds = 0;
  double longest_pause = 0;  ///< Before this one.
};

/// Sent about once in each timing_interval(), while the node's workers take steps.
struct Timings {
  static constexpr auto kType = "timings";
  int attempt = 0;
  std::string machine;  ///< The same for nodes that share cores.
  std::vector<report::RankTiming> ranks;
};

/// One worker's answer to a channel::ProfileRequest.
struct Profiled {
  static constexpr auto kType = "profiled";
  int attempt = 0;
  int rank = 0;
  channel::Profile profile;
};

/// The node was told to stop, and is stopping its workers.
struct Leave {
  static constexpr auto kType = "leave";
  int signal = 0;
  bool preempted = false;  ///< As far as one can tell, no person asked for it.
  bool whole_job = false;
  bool in_step = false;  ///< It is a task of a Slurm step, all of whose tasks get a signal at about one time.

  /// As NodeEvidence::stop_signal has it.
  int signal_for_report() const { return preempted || signal != SIGTERM ? signal : SIGINT; }
};

/// Asks for the state of all workers, on behalf of `dtrain status`, or else for their profiles.
struct Query {
  static constexpr auto kType = "query";
  int id = 0;
  bool stacks = false;
  double profile_seconds = 0;
};

/// Answers OpenPort. The address is empty if the node cannot listen.
struct PortOpen {
  static constexpr auto kType = "port-open";
  std::string address;
};

/// Answers TestLinks, for each of its addresses.
struct LinksTested {
  static constexpr auto kType = "links-tested";
  std::vector<bool> reached;
};

/// From a coordinator, to an address where another may be at work on the same job.
struct Announce {
  static constexpr auto kType = "announce";
  std::string job_id;
  int64_t term = 0;
  std::string address;  ///< If empty, it is filled in on arrival, as that of a Join is.
};

struct Refused {
  static constexpr auto kType = "refused";
  std::string reason;
  std::string holder;  ///< Of the port, filled in on arrival if it is on the node's own host.
};

/// All that a node needs in order to act rightly should the coordinator vanish. Sent whenever it changes,
/// and before the Start, Stop or Ended that the change leads to.
struct Update {
  static constexpr auto kType = "update";
  JobState job;
  std::optional<std::string> successor;   ///< The Join::address of the nodes that are to take over.
  std::vector<std::string> next_in_line;  ///< Where a node that has missed a change of successor may look.
  bool can_shrink = false;                ///< The job would go on without any one node that fell silent.
  bool leaving = false;                   ///< The coordinator's own node has been told to stop.

  bool operator==(const Update&) const = default;
};

/// Answers Join, and tells an evicted node so.
struct Welcome {
  static constexpr auto kType = "welcome";
  enum class Standing {
    kMember,      ///< Of the running attempt.
    kWaiting,     ///< No attempt starts until it has stopped any workers that it has, and said Ready.
    kUncertain,   ///< The same, from a coordinator that knows only what its nodes have told it.
    kSuperseded,  ///< The job has not waited for it. It kills any workers that it has, and says Ready.
  };
  Standing standing = Standing::kWaiting;
  Rules rules;
  Update update;
  int concluded = 0;         ///< The coordinator has the reports of the attempts before this one.
  std::string coordinator;   ///< Random, and new for each coordinator.
  bool own_process = false;  ///< It is `dtrain store`, and no launcher.
  std::string address;       ///< The node's Join::address.
};

struct Notice {
  static constexpr auto kType = "notice";
  std::string text;
};

/// The job has stood still for this long, and is left running.
struct LongWait {
  static constexpr auto kType = "long-wait";
  double seconds = 0;
  bool stalled = false;  ///< No rank does anything, where otherwise some wait for others.
  std::optional<report::Cause> cause;
};

/// All that there are now. Sent when that changes.
struct Stragglers {
  static constexpr auto kType = "stragglers";
  int attempt = 0;
  std::vector<report::Straggler> ranks;
};

/// A node's place in an attempt.
struct Assignment {
  std::string host;
  int node_rank = 0;
  int first_rank = 0;
  int workers = 0;

  bool holds(int rank) const { return rank >= first_rank && rank < first_rank + workers; }
  /// Its ranks, with nothing seen of them yet.
  report::NodeEvidence blank_evidence() const;
};

/// Repeated to a member that joins again.
struct Start {
  static constexpr auto kType = "start";
  std::string launch;
  int attempt = 0;
  int restarts = 0;
  int nodes = 0;
  double seconds = 0;  ///< Since the job started.
  Assignment assignment;
  int world_size = 0;
  int first_role_rank = 0;
  int role_size = 0;
  Assignment coordinator_assignment;  ///< Without workers if the coordinator's host runs none.
  std::string coordinator_address;    ///< Where other hosts reach it; empty if all nodes share its host.
};

/// Asks for an Observed.
struct Survey {
  static constexpr auto kType = "survey";
  int id = 0;
  bool sample = false;  ///< Ask the workers where they are.
  bool keep = false;    ///< The samples are evidence for this attempt's diagnosis.
};

struct Stop {
  static constexpr auto kType = "stop";
  bool may_go_on = false;
  std::string reason;
  std::vector<int> culprits;  ///< Ranks whose exit handlers may run to their end.
  /// As far as it is known. It stands in the nodes' own reports if the coordinator is lost during the stop.
  std::optional<report::Cause> cause;
  std::string note;
};

struct Ended {
  static constexpr auto kType = "ended";
  report::Attempt attempt;
  bool say_ready = false;  ///< Not when this is history for a newcomer, or the job is over.
};

struct Answer {
  static constexpr auto kType = "answer";
  int id = 0;
  std::vector<report::NodeEvidence> nodes;
  std::vector<report::RankProfile> profiles;
};

/// Asks the node to listen on a free port until its attempt has Ended.
struct OpenPort {
  static constexpr auto kType = "open-port";
};

struct TestLinks {
  static constexpr auto kType = "test-links";
  std::vector<std::string> addresses;
};

/// A coordinator's last word to the nodes of a job that goes on. It also answers a Join where there is none.
struct Handover {
  static constexpr auto kType = "handover";
  std::string address;    ///< Of the coordinator that the job has now, if it is known to have one.
  bool in_order = false;  ///< No attempt is under way, here or anywhere.
  std::optional<report::Cause> cause;  ///< Of the failure of an attempt that it leaves unfinished.
};

using Up = std::variant<Join, Ready, Observed, Stalled, Quiet, Timings, Profiled, Leave, Query, PortOpen,
                        LinksTested, Announce>;
using Down = std::variant<Refused, Welcome, Update, Notice, LongWait, Stragglers, Start, Survey,
                          channel::ProfileRequest, Stop, OpenPort, TestLinks, Ended, Verdict, Ending, Answer,
                          Handover>;

/// One line, with its newline.
std::string encode(const Up& message);
std::string encode(const Down& message);

/// Nothing for a line that is malformed or of an unknown type.
std::optional<Up> decode_up(std::string_view line);
std::optional<Down> decode_down(std::string_view line);

}  // namespace dtrain::rendezvous
