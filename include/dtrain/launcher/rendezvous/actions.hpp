#pragma once

// What a Participant asks of the world. The caller does each in order, and reports what came of it later,
// never from within.

#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "dtrain/launcher/rendezvous/coordinator_outbox.hpp"

namespace dtrain::rendezvous {

// The workers. Node::on_workers reports each change.

struct StartWorkers {
  Start start;
};
/// It also ends a suspension.
struct StopWorkers {
  int signal = 0;
  bool halt = false;  ///< Workers that can regroup are halted rather than ended.
  /// Those that raised are ending by themselves, and their exit handlers may finish.
  std::set<int> culprits;
  bool rank_failed = false;  ///< So no collective of this attempt will end.
  bool stuck = false;        ///< They hang, and may never act on the signal.
};
/// With SIGKILL, and no signal before it that a handler could act on.
struct KillWorkers {};
/// With SIGSTOP, or SIGCONT to undo it.
struct SuspendWorkers {
  bool suspend = true;
};
/// Answered by Node::on_sampled.
struct SampleWorkers {
  Survey survey;
};
/// Ends the spares and halted workers too. Answered by Node::on_dismissed.
struct DismissWorkers {
  bool succeeded = false;
};

// The rest of the node.

/// Answered by Node::on_health. It replaces a check that is under way.
struct CheckHealth {};
/// Adds an attempt to the run's report, or replaces the one with its number.
struct RecordAttempt {
  report::Attempt attempt;
};
struct Say {
  enum class Level { kJobNews, kInfo, kWarning };  ///< The job's news is the same on every node.
  Level level = Level::kInfo;
  std::string text;
};
/// The workers are gone, and no other node depends on this process.
struct ExitLauncher {
  Verdict verdict;
};

// The network.

using ConnectionId = int;

/// Answered in a bounded time by CoordinatorLink::on_open or CoordinatorLink::on_closed. An address is
/// "host:port"; an empty one is the endpoint.
struct Dial {
  ConnectionId connection = 0;
  std::string address;
};
struct Send {
  ConnectionId connection = 0;
  Up message;
};
/// What was sent still arrives. Nothing more is reported of the connection.
struct Close {
  ConnectionId connection = 0;
};
/// Opens the coordinator's port. Answered by CoordinatorLink::on_listening.
struct Listen {
  bool only_at_endpoint = false;  ///< Not unless the endpoint is this host's.
};
/// Frees the port. Nodes that are connected stay so.
struct StopListening {};
/// Empties the store for a new attempt.
struct ResetStore {};

// The record of the job.

/// A call to etcd, which gets its EtcdReply in order. One that has no answer may yet have taken effect.
struct EtcdCall {
  enum class Kind { kTransaction, kGrant, kKeepAlive };
  Kind kind = Kind::kTransaction;
  double seconds = 0;  ///< Of the lease to grant.
  std::string lease;   ///< To keep alive, or to put keys under.

  /// An empty value stands for an absent key.
  using Values = std::vector<std::pair<std::string, std::string>>;
  Values conditions;
  Values writes;                   ///< Made if all conditions hold.
  std::vector<std::string> reads;  ///< Made after them, or in their place.
};
struct EtcdReply {
  std::string problem;     ///< Why there is no answer.
  bool succeeded = false;  ///< The conditions held, or the lease lives.
  std::string lease;
  std::vector<std::string> values;
  int64_t revision = 0;  ///< It rises with every write.
  std::string own_host;  ///< The address from which etcd was reached.
};
/// Without etcd, endings are kept in a file of the user's. Answered by CoordinatorLink::on_endings and
/// on_ending_written.
struct ReadEndings {};
struct WriteEnding {
  Ending ending;
};

/// OpenPort, TestLinks and ProfileRequest are answered through Node::pass_on.
using NodeAction = std::variant<StartWorkers, StopWorkers, KillWorkers, SuspendWorkers, SampleWorkers,
                                DismissWorkers, CheckHealth, OpenPort, TestLinks, channel::ProfileRequest,
                                Answer, LongWait, Stragglers, RecordAttempt, Say, ExitLauncher>;
using NetworkAction = std::variant<Dial, Send, Close, Listen, StopListening, ResetStore, Delivery, EtcdCall,
                                   ReadEndings, WriteEnding>;
using Action = std::variant<NodeAction, NetworkAction>;

/// The clock that a participant's parts share, and what they want done.
struct Outbox : Clock {
  std::vector<Action> actions;

  void add(Action action) { actions.push_back(std::move(action)); }
  void say(Say::Level level, std::string text) { add(Say{level, std::move(text)}); }
};

}  // namespace dtrain::rendezvous
