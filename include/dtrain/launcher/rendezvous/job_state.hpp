#pragma once

// What outlives a coordinator: the state of its launch, and the record of a launch's end.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "dtrain/launcher/rendezvous/command_digest.hpp"
#include "dtrain/launcher/rendezvous/rules.hpp"
#include "dtrain/launcher/report/diagnosis/report.hpp"

namespace dtrain::rendezvous {

/// Random, and new for each launcher process.
using NodeId = std::string;

using report::kNodeLostExitCode;
using report::kStartFailedExitCode;

/// How a launcher exits. As a message, it dismisses one node from a job that may go on.
struct Verdict {
  static constexpr auto kType = "verdict";
  report::Outcome outcome = report::Outcome::kFailed;
  int exit_code = 1;
  std::string reason;

  bool operator==(const Verdict&) const = default;
};

/// What follows the latest attempt, as far as that is decided. The coordinator tells all nodes before it
/// acts, so that whoever takes over decides alike. Within an attempt, a later value replaces an earlier one.
enum class Sequel {
  kRestart,      ///< Its end costs a restart. This holds for as long as it runs.
  kFreeRestart,  ///< It is being stopped for a node that came or was told to go.
  kEnd,          ///< It is being stopped for good.
  kPaid,         ///< It is over, and `restarts` has counted it.
};

/// Something that is held against a node, and against the next launcher that its host starts.
struct Strike {
  enum class Kind { kFailure, kSilence, kBrokenLinks, kHardware };
  Kind kind = Kind::kFailure;
  std::string host;
  NodeId node;
  double seconds = 0;  ///< Since the job started.

  bool operator==(const Strike&) const = default;
};

/// Only a coordinator changes it. Every node keeps a copy and brings it to the next coordinator; under the
/// etcd backend, so does etcd.
struct JobState {
  std::string launch;          ///< Random. Empty for a launcher that no coordinator has welcomed.
  CommandDigest command;       ///< What the nodes of the first attempt had in common.
  CommandDigest host_command;  ///< That of the coordinator's own node.
  int64_t term = 0;            ///< A coordinator yields to one of a later term.
  std::string address;         ///< The coordinator's, under the etcd backend.

  int attempts = 0;  ///< How many have started.
  int restarts = 0;
  int nodes = 0;             ///< In the latest attempt.
  bool host_trains = false;  ///< The coordinator's own node is one of them.
  Sequel sequel = Sequel::kPaid;
  Verdict verdict;  ///< With Sequel::kEnd.
  std::vector<Strike> strikes;
  double seconds = 0;  ///< Since the job started, when this copy was sent.

  bool restarts_left(const Rules& rules) const { return restarts < rules.max_restarts; }
  /// Whether another attempt could follow if the coordinator were lost now.
  bool can_go_on(const Rules& rules) const {
    return sequel == Sequel::kRestart ? restarts_left(rules) : sequel != Sequel::kEnd;
  }

  bool operator==(const JobState&) const = default;
};

/// The end of a launch. As a message, it ends every node.
struct Ending {
  static constexpr auto kType = "ending";
  std::string launch;
  std::string job_id;
  int64_t term = 0;
  int attempts = 0;
  Verdict verdict;
  bool recorded = true;  ///< Else etcd did not answer the coordinator, and each node is to try.

  bool operator==(const Ending&) const = default;
};

/// The stored forms, which carry a format number. Text that is not one reads as empty.
std::string write_state(const JobState& state);
JobState read_state(std::string_view text);
std::vector<Ending> read_endings(std::string_view text);
/// Null if that launch has not ended.
const Ending* find_ending(const std::vector<Ending>& endings, const std::string& launch);
/// Drops the oldest once there are many.
void keep_latest(std::vector<Ending>& endings);
/// `text` with one more ending, as far as keep_latest() allows.
std::string add_ending(std::string_view text, const Ending& ending);

}  // namespace dtrain::rendezvous
