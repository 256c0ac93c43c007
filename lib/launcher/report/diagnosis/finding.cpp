#include "finding.hpp"

#include <algorithm>
#include <csignal>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/os/signal_names.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"
#include "dtrain/launcher/report/diagnosis/traceback.hpp"

namespace dtrain::report {
namespace {

constexpr size_t kLongestEvidenceLine = 400;
constexpr size_t kOutputLines = 10;
constexpr size_t kKernelLines = 3;
/// A program that exits with a code is judged by this much of its last output. Earlier text is a warning.
constexpr size_t kLastWordsBytes = 2048;

/// The signal that ended the worker's program, which may have run under a shell. 0 if none did.
int fatal_signal(const RankEvidence& rank) {
  if (const int crash = os::signal_named_in(first_line(rank.crash_stack))) return crash;
  if (!rank.exit) return 0;
  const int passed_on = rank.exit->code - 128;
  if (passed_on <= 0 || os::signal_words(passed_on).empty()) return rank.exit->signal;
  const bool reported = tail_of(rank.stderr_tail, kLastWordsBytes).contains(os::signal_words(passed_on));
  return reported || passed_on == SIGTERM || passed_on == rank.passed_signal ? passed_on : 0;
}

bool is_warning(std::string_view line) {
  line = without_rank_prefix(line);
  return line.starts_with("[W") || line.starts_with("  ") || line.contains("Warning: ");
}

void add_kernel_lines(Cause& cause, const NodeEvidence& node, bool about_gpu) {
  size_t added = 0;
  for (const std::string& line : node.kernel_lines) {
    if (line.contains("Xid") != about_gpu || added++ >= kKernelLines) continue;
    cause.evidence.push_back("kernel: " + shortened(trim(line), kLongestEvidenceLine));
  }
}

void add_shared_memory(Cause& cause, const NodeEvidence& node) {
  if (node.shm_size_bytes == 0) return;
  cause.evidence.push_back(fmt::format("/dev/shm holds {}, of which {} is in use",
                                       bytes_text(node.shm_size_bytes), bytes_text(node.shm_used_bytes)));
}

void add_other_gpu_users(Cause& cause, const NodeEvidence& node) {
  for (const GpuFigures& gpu : node.gpus) {
    for (const std::string& other : gpu.others) {
      cause.evidence.push_back(fmt::format("{} of GPU {}, and is no part of this job", other, gpu.index));
    }
  }
}

void blame_oom_killer(Cause& cause, const NodeEvidence& node, const RankEvidence& rank) {
  cause.kind = Kind::kOutOfMemory;
  cause.hint = hint_for(Situation::kOomKilled);
  if (node.memory_limit_bytes > 0) {
    cause.evidence.push_back(fmt::format("the memory limit is {}", bytes_text(node.memory_limit_bytes)));
  }
  if (rank.exit && rank.exit->peak_memory_bytes > 0) {
    cause.evidence.push_back(fmt::format("the rank had used {}", bytes_text(rank.exit->peak_memory_bytes)));
  }
  add_kernel_lines(cause, node, /*about_gpu=*/false);
}

/// From NCCL's "WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=8, …" or from the first, which is the rank's
/// own, "CollectiveFingerPrint(SequenceNumber=5, OpType=ALLREDUCE, TensorShape=[8], …".
std::optional<channel::Collective> collective_named_in(std::string_view line) {
  const std::string_view name = after(line, "OpType=", ",)");
  if (name.empty()) return std::nullopt;
  channel::Collective collective{.group = "0", .name = std::string(name), .pending = true};
  if (const std::string_view work = after(line, "WorkNCCL(SeqNum="); !work.empty()) {
    collective.sequence = leading_number(work).value_or(0);
    const std::string_view count = after(work, "NumelIn=", ",)");
    if (!count.empty()) collective.inputs = fmt::format("[{}]", count);
    return collective;
  }
  const std::string_view own = line.substr(0, line.find(", but Rank"));
  collective.sequence = leading_number(after(own, "SequenceNumber=")).value_or(0) + 1;
  if (own.contains("TensorShape=[")) {
    collective.inputs =
        fmt::format("{}[{}]", after(own, "TensorDtypes=", ",)"), after(own, "TensorShape=[", "]"));
  }
  return collective;
}

/// Refines a failure by the message that came with it.
void apply(Finding& finding, const Match& match) {
  Cause& cause = *finding.failure;
  finding.meaning = match.meaning;
  finding.blamed_rank = match.rank;
  finding.named_collective = collective_named_in(match.line);
  if (!match.hint.empty()) cause.hint = match.hint;
  if (match.hint == hint_for(Situation::kWrongInterpreter) && !finding.node->interpreter.empty()) {
    cause.evidence.push_back("the interpreter is " + finding.node->interpreter);
  }
  switch (match.meaning) {
    case Meaning::kOutOfMemory:
      cause.kind = Kind::kOutOfMemory;
      add_other_gpu_users(cause, *finding.node);
      break;
    case Meaning::kSharedMemory:
      add_shared_memory(cause, *finding.node);
      break;
    case Meaning::kLoaderKilled:
      if (finding.node->oom_kills == 0) break;
      cause.evidence.emplace_back("the kernel's OOM killer ended a process of this job");
      blame_oom_killer(cause, *finding.node, *finding.rank);
      break;
    case Meaning::kCannotStart:
      // A code above 128 is a wrapper's word for a signal, and so the program had started.
      if (cause.kind != Kind::kExitCode || cause.exit_code > 128) break;
      cause.kind = Kind::kStartFailed;
      cause.permanent = true;
      break;
    default:
      break;
  }
}

Meaning meaning_of(channel::Failure failure) {
  switch (failure) {
    case channel::Failure::kMismatch:
      return Meaning::kMismatch;
    case channel::Failure::kNoStore:
      return Meaning::kNoStore;
    case channel::Failure::kTimedOut:
      return Meaning::kTimedOut;
    case channel::Failure::kLostPeer:
      return Meaning::kLostPeer;
    default:
      return Meaning::kOwnError;
  }
}

void read_exception(Finding& finding, const channel::Exception& exception) {
  const std::optional<Exit>& exit = finding.rank->exit;
  finding.failure = Cause{.kind = Kind::kException,
                          .message = shortened(trim(exception.message), kLongestMessage),
                          .traceback = exception.traceback,
                          .permanent = exception.permanent};
  if (exit && exit->code != 0 && exit->code != 128 + SIGTERM) finding.failure->exit_code = exit->code;
  if (exception.held_up) finding.failure->hint = hint_for(Situation::kHeldUp);
  if (exception.failure != channel::Failure::kUntold) {
    apply(finding, {.meaning = meaning_of(exception.failure), .rank = exception.peer});
    return;
  }
  const std::string messages = fmt::format("{}\n{}", exception.message, chain_messages(exception.traceback));
  const Match match = recognise(messages);
  apply(finding, match);
  if (match.meaning != Meaning::kNone && !exception.message.contains(match.line)) {
    finding.failure->evidence.push_back("it followed " + shortened(match.line, kLongestEvidenceLine));
  }
}

/// An abort is usually an uncaught C++ exception or a failed assertion, and either says why first.
void read_abort(Finding& finding) {
  const std::string_view output = finding.rank->stderr_tail;
  const Match match = recognise(output);
  std::string_view reason = match.line;
  const size_t what = output.rfind("what():");
  if (what != std::string_view::npos) {
    const std::string_view said = trim(after(output.substr(what), "what():"));
    if (match.meaning == Meaning::kNone || match.line.contains("what():") || is_warning(match.line)) {
      reason = said;
    }
  }
  if (!reason.empty()) finding.failure->message += fmt::format(": {}", shortened(reason, kLongestMessage));
  apply(finding, match);
}

void read_signal(Finding& finding, int signal) {
  const NodeEvidence& node = *finding.node;
  Cause& cause = finding.failure.emplace(Cause{.kind = Kind::kSignal,
                                               .message = os::signal_name(signal),
                                               .traceback = without_probe(finding.rank->crash_stack),
                                               .exit_code = 128 + signal});
  if (!os::signal_words(signal).empty()) cause.message += fmt::format(" ({})", os::signal_words(signal));
  if (signal == SIGKILL && node.oom_kills > 0) {
    cause.message = "SIGKILL from the kernel's OOM killer: out of memory";
    blame_oom_killer(cause, node, *finding.rank);
  } else if (signal == SIGKILL) {
    // Without the limit, the counters were not read either, as for a saved log.
    if (node.memory_limit_bytes > 0) {
      cause.evidence.emplace_back("it came from another process, not from dtrain");
    }
    if (node.memory_limit_bytes == 0) cause.hint = hint_for(Situation::kKilledFromOutside);
  } else if (signal == SIGBUS) {
    cause.hint = hint_for(Situation::kBusError);
    add_shared_memory(cause, node);
  } else if (signal == SIGABRT) {
    read_abort(finding);
  } else if (signal == SIGTERM) {
    finding.meaning = Meaning::kTerminated;
  } else if (signal == finding.rank->passed_signal) {
    cause.evidence.push_back(fmt::format("the launcher got {} and passed it on", os::signal_name(signal)));
    cause.hint = hint_for(Situation::kNoHandler);
  } else if (signal == SIGSEGV || signal == SIGILL) {
    cause.hint = hint_for(signal == SIGILL ? Situation::kIllegalInstruction : Situation::kCrash);
  }
}

/// Without Python's warnings, each with its line of source. A program goes on after those, whatever they say.
std::string without_warnings(std::string_view output) {
  std::string kept;
  bool in_warning = false;
  for (const std::string_view line : lines_of(output)) {
    in_warning = line.contains("Warning: ") || (in_warning && line.starts_with("  "));
    if (!in_warning) kept.append(line) += '\n';
  }
  return kept;
}

void read_exit_code(Finding& finding) {
  const RankEvidence& rank = *finding.rank;
  const std::string output = without_warnings(rank.stderr_tail);
  const Match match = recognise(tail_of(output, kLastWordsBytes));
  std::string_view last_words = match.line;
  if (const auto lines = last_lines(output, 1); last_words.empty() && !lines.empty()) {
    last_words = trim(lines[0]);
  }
  finding.failure =
      Cause{.kind = Kind::kExitCode,
            .message = fmt::format("exit code {}{}{}", rank.exit->code, last_words.empty() ? "" : ": ",
                                   shortened(last_words, kLongestEvidenceLine)),
            .exit_code = rank.exit->code};
  apply(finding, match);
}

/// An exception that was caught and turned into an exit code, or that no probe reported. A victim may
/// also crash on its way out.
bool read_printed_exception(Finding& finding, int signal) {
  const std::optional<channel::WorkerSample>& sample = finding.rank->sample;
  const std::optional<channel::Exception> printed =
      printed_exception(sample && !sample->handled.empty() ? sample->handled : finding.rank->stderr_tail);
  if (!printed) return false;
  Finding trial = finding;
  read_exception(trial, *printed);
  const bool failed_by_code = signal == 0 && finding.rank->exit && finding.rank->exit->code != 0;
  const bool victim = trial.meaning >= Meaning::kNoStore && signal != SIGKILL;
  if (failed_by_code || victim) finding = std::move(trial);
  return failed_by_code || victim;
}

void read_failure(Finding& finding) {
  const RankEvidence& rank = *finding.rank;
  if (!rank.start_error.empty()) {
    finding.failure =
        Cause{.kind = Kind::kStartFailed,
              .message = rank.start_error,
              .exit_code = rank.exit && rank.exit->code != 0 ? rank.exit->code : kStartFailedExitCode,
              .permanent = true};
    return;
  }
  if (rank.exception) {
    finding.time = rank.exception_time;
    read_exception(finding, *rank.exception);
    return;
  }
  int signal = fatal_signal(rank);
  if (rank.exit && rank.exit->code == 128 + SIGKILL && finding.node->oom_kills > 0) signal = SIGKILL;
  if (signal == 0 && !rank.exit) return;
  finding.time = rank.crash_stack.empty() ? rank.exit->time : rank.crash_time;
  if (read_printed_exception(finding, signal)) return;
  if (signal != 0) {
    read_signal(finding, signal);
  } else if (rank.exit->code != 0) {
    read_exit_code(finding);
  }
}

Role role_of(const Finding& finding) {
  const RankEvidence& rank = *finding.rank;
  if (rank.stop_time && finding.time >= *rank.stop_time && rank.start_error.empty()) return Role::kRunning;
  if (!finding.failure) return rank.exit ? Role::kFinished : Role::kRunning;
  if (finding.meaning == Meaning::kTerminated) return Role::kTerminated;
  return finding.meaning >= Meaning::kMismatch ? Role::kVictim : Role::kCulprit;
}

/// NCCL's watchdog speaks at the timeout, and takes about a minute more to abort the process.
void read_dying_words(Finding& finding) {
  const Match match = recognise(tail_of(finding.rank->stderr_tail, 4 * kLastWordsBytes));
  if (match.meaning != Meaning::kTimedOut && match.meaning != Meaning::kLostPeer) return;
  finding.meaning = match.meaning;
  finding.named_collective = collective_named_in(match.line);
}

}  // namespace

Finding examine(const NodeEvidence& node, const RankEvidence& rank) {
  Finding finding{.node = &node, .rank = &rank};
  read_failure(finding);
  finding.role = role_of(finding);
  if (finding.role == Role::kRunning && finding.meaning <= Meaning::kTerminated) {
    finding.meaning = Meaning::kNone;
    read_dying_words(finding);
  }
  if (finding.failure && finding.role == Role::kCulprit) {
    add_kernel_lines(*finding.failure, node, /*about_gpu=*/true);
  }
  return finding;
}

void add_last_output(Cause& cause, const RankEvidence& rank) {
  std::string_view output = rank.stderr_tail;
  if (cause.traceback.starts_with(kTracebackHeader) && cause.kind != Kind::kHang) {
    // What came before the traceback adds more than a second copy of it.
    const size_t header = output.rfind(kTracebackHeader);
    if (header != std::string_view::npos) output = output.substr(0, output.rfind('\n', header) + 1);
  }
  const bool from_outside = cause.exit_code == 128 + SIGKILL;
  for (const std::string_view line : last_lines(output, kOutputLines)) {
    if ((from_outside && is_warning(line)) || (cause.traceback.empty() && cause.message == line)) continue;
    cause.evidence.push_back(fmt::format("{}{}", kOutputPrefix, shortened(line, kLongestEvidenceLine)));
  }
}

}  // namespace dtrain::report
