#pragma once

// What passes between a dtrain that starts nodes through SSH, or a sweep's trials, and each `dtrain launch
// --attached`.
//
// Down the launcher's stdin goes first its LaunchRequest, which keeps arguments away from shells and secrets
// off command lines, and then lines of Orders. Up come marked lines on its stderr.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dtrain/common/channel.hpp"
#include "dtrain/launcher/os/host.hpp"

namespace dtrain::options::attachment {

/// The launcher's first line.
inline constexpr std::string_view kStartedMark = "\036dtrain-started";
/// The job has started, and the run's id follows. A launcher under --detach writes it too.
inline constexpr std::string_view kRunningMark = "\036dtrain-running ";
/// The run's report follows this mark, and a status that was asked for the other.
inline constexpr std::string_view kReportMark = "\036dtrain-report ";
inline constexpr std::string_view kStatusMark = "\036dtrain-status ";
/// In a sweep's trial, each of rank 0's Scores follows this one.
inline constexpr std::string_view kScoresMark = "\036dtrain-scores ";

/// An empty line goes down this often. A launcher that hears nothing for kSilenceSeconds stops the job.
inline constexpr double kBeatSeconds = 5;
inline constexpr double kSilenceSeconds = 60;

struct LaunchRequest {
  std::string folder;
  std::string python;  ///< Used if the node has it too.
  os::Environment variables;
  std::vector<std::string> words;  ///< Those after `dtrain launch`.
  std::vector<int> cpus;           ///< To keep to; none for any.
};

struct AttemptScores {
  static constexpr auto kType = "scores";
  int attempt = 0;
  channel::Scores scores;
};

struct Order {
  static constexpr auto kType = "order";
  enum class Action { kPassSignal, kStop, kPreempt, kStatus };
  Action action = Action::kPassSignal;
  int signal = 0;
  /// For kStatus. The answer has the same id.
  int id = 0;
  bool stacks = false;
  double profile_seconds = 0;
};

std::string encode(const LaunchRequest& launch_request);
std::string encode(const Order& order);
std::string encode(const AttemptScores& scores);

/// Reads the LaunchRequest from stdin, takes on its folder, variables and CPUs, and returns its words. Throws
/// Error.
std::vector<std::string> apply_launch_request();
std::optional<Order> decode_order(std::string_view line);
std::optional<AttemptScores> decode_scores(std::string_view line);

}  // namespace dtrain::options::attachment
