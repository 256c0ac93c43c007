#include "log_parser.hpp"

#include <algorithm>
#include <csignal>
#include <utility>

#include "dtrain/launcher/os/signal_names.hpp"
#include "dtrain/launcher/report/diagnosis/signatures.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"

namespace dtrain::report {
namespace {

using Form = Symptom::Form;

constexpr size_t kLogBytesWithStacks = size_t{8} << 20;
constexpr size_t kMostLogBytes = size_t{24} << 20;
constexpr size_t kMostAttempts = 4096;
constexpr size_t kLongestRemark = 1024;

size_t bytes_of(const Symptom& symptom) {
  return sizeof symptom + symptom.text.message.size() + symptom.text.traceback.size();
}

/// NCCL's own prefix: "[Rank 3]", or the same within "[PG ID 0 … Rank 3]". In another group, it is no global
/// rank.
int rank_in_nccl_line(std::string_view text) {
  const bool default_group = text.contains("[PG ID 0 ") || text.contains("[PG 0 ");
  return default_group ? number_after(text.substr(text.find("[PG ")), " Rank ")
                       : number_after(text, "[Rank ");
}

/// Every rank reports another's timeout. One that had finished all its collectives was not waiting.
bool was_idle_at_timeout(std::string_view text) {
  const std::string_view enqueued = after(text, "ast enqueued NCCL work: ", ",");
  return !enqueued.empty() && enqueued == after(text, "ast completed NCCL work: ", ".,\n");
}

/// The script that a fatal exception left, or "".
std::string_view script_of(const Symptom& symptom) {
  const std::string_view traceback = symptom.text.traceback;
  const size_t top = traceback.find(", in <module>");
  if (symptom.form != Form::kException || top == kNowhere) return "";
  return after(traceback.substr(traceback.rfind('\n', top) + 1), "File \"", "\"");
}

/// Makes the box in which Python draws an ExceptionGroup a plain traceback, without the group's members.
std::optional<std::string_view> without_group_box(std::string_view line) {
  if (!line.starts_with("  ")) return line;
  if (line.starts_with("    | ") || line.starts_with("    +--") || line.starts_with("  +-+-")) {
    return std::nullopt;
  }
  if (!skip(line, "  + Exception Group ")) skip(line, "  | ");
  return line;
}

void forget_nameless(Diagnosis& diagnosis) {
  const auto forget = [](std::vector<int>& ranks) {
    return std::erase_if(ranks, [](int rank) { return rank < 0; });
  };
  if (diagnosis.root_cause && forget(diagnosis.root_cause->ranks) > 0 &&
      diagnosis.root_cause->ranks.empty()) {
    diagnosis.root_cause->evidence.insert(diagnosis.root_cause->evidence.begin(),
                                          "the log does not say which rank");
  }
  for (Cause& cause : diagnosis.other_causes) forget(cause.ranks);
  forget(diagnosis.victims);
  forget(diagnosis.stopped);
}

}  // namespace

LogParser::LogParser()
    : stacks_([this](Symptom symptom, int recorded_for) { add(std::move(symptom), recorded_for); }) {}

void LogParser::read(const Source& source, std::string_view text) {
  ++now_.line;
  const std::optional<std::string_view> unboxed = without_group_box(text);
  if (!unboxed) return;
  text = *unboxed;
  std::string joined;
  if (!wrapped_.empty()) text = joined = std::exchange(wrapped_, {}).append(" ").append(text);
  text = reindent_(text);
  log_.highest_rank = std::max(log_.highest_rank, source.rank);
  if (in_own_summary_ && own_summary_->read(text)) return;
  in_own_summary_ = false;
  const Marked marked = marker_of(text);
  if (marked.marker == Marker::kNone && stacks_.idle()) {
    read_output(source, text);
    return;
  }
  if (marked.marker == Marker::kMpiSignal && joined.empty() && !text.contains(" (")) {
    wrapped_ = text.substr(0, kLongestRemark);
    note_failure();
    return;
  }
  if (marked.marker == Marker::kEntryTraceback) {
    stacks_.expect_quoted(source, entry_pid_);
    return;
  }
  // A traceback's last line may be marked too.
  if (stacks_.read(source, text, marked, now_)) last_event_ = now_;
  if (marked.marker != Marker::kNone) {
    read_marked(source, text, marked);
  } else if (last_event_.line != now_.line) {
    read_output(source, text);
  }
}

void LogParser::read_output(const Source& source, std::string_view text) {
  // A log that was cut, or whose repeated lines Ray dropped, may lack the header of a traceback.
  const bool after_frame = recent_.latest().starts_with("  ");
  if (after_frame && surely_exception(text)) {
    add_line(Form::kException, source, text);
    return;
  }
  if (const Match match = recognise(text); match.meaning != Meaning::kNone) {
    add_line(Form::kRemark, source, match.line);
    return;
  }
  const uint64_t horizon = 2 * kMuchProgress + 4 * kProgressLine * (log_.highest_rank + 1);
  if (last_event_.line > 0 && now_.progress - last_event_.progress < horizon) {
    now_.progress += progress_in(text);
  }
  recent_.add(source, text);
}

ProcessEnd& LogParser::ending_of(int pid) {
  if (log_.endings.size() >= kMostProcesses) log_.endings.erase(log_.endings.begin());
  return log_.endings.try_emplace(pid, ProcessEnd{.line = now_.line}).first->second;
}

void LogParser::note_failure() {
  last_verdict_ = last_event_ = now_;
  if (std::exchange(log_.launcher_saw_failure, true)) return;
  for (const LastLines::Line& line : recent_.all()) {
    if (progress_in(line.text) == 1) log_.last_output[line.source] += line.text + '\n';
  }
}

/// A launcher reports its workers' failure with an exception of its own.
bool LogParser::is_launchers_own(const Symptom& symptom) {
  const std::string_view message = symptom.text.message;
  const std::string_view type = message.substr(0, message.find(':'));
  if (type.ends_with("SignalException")) {
    if (log_.job.stop_signal == 0) log_.job.stop_signal = number_after(message, "got signal: ", SIGTERM);
    return true;
  }
  const bool accelerate = type.ends_with("CalledProcessError") &&
                          symptom.text.traceback.contains("accelerate/commands/launch.py");
  if (accelerate && log_.endings.empty()) {
    const int signal = os::signal_named_in(after(message, "died with"));
    ending_of(-2) = {.source = {.rank = 0},
                     .code = signal != 0 ? -signal : number_after(message, "exit status ", 1),
                     .line = now_.line};
  }
  const auto wrappers = {"ChildFailedError", "TrainingFailedError",    "TuneError",
                         "WorkerGroupError", "ProcessExitedException", "ProcessRaisedException",
                         "ActorDiedError"};
  const bool own = accelerate || message.contains("Training failed due to worker errors") ||
                   std::ranges::any_of(wrappers, [&](const char* name) { return type.ends_with(name); });
  if (own || type.starts_with("ray.")) {
    job_ended_ = true;
    note_failure();
  }
  return own;
}

void LogParser::add_line(Form form, const Source& source, std::string_view text) {
  last_event_ = now_;
  add({.form = form,
       .source = source,
       .text = {.message = shortened(text, kLongestRemark)},
       .line = now_.line,
       .progress = now_.progress},
      0);
}

void LogParser::add(Symptom symptom, int recorded_for) {
  std::string& message = symptom.text.message;
  message.resize(std::min(message.size(), message.find(" [repeated ")));  // Ray's note.
  if (symptom.form == Form::kException && recorded_for == 0 && is_launchers_own(symptom)) return;
  if (symptom.source.rank < 0) symptom.source.rank = rank_in_nccl_line(message);
  log_.highest_rank = std::max(log_.highest_rank, symptom.source.rank);
  if (was_idle_at_timeout(message)) return;
  if (log_bytes_ > kLogBytesWithStacks && recognise(message).meaning >= Meaning::kTimedOut) {
    symptom.text.traceback = std::string();
  }
  if (recorded_for != 0) {
    if (log_.endings.size() > 256) symptom.text.traceback = std::string();
    ending_of(recorded_for).recorded = std::move(symptom.text);
    return;
  }
  log_bytes_ += bytes_of(symptom);
  log_.symptoms.push_back(std::move(symptom));
  while (log_bytes_ > kMostLogBytes) {
    log_bytes_ -= bytes_of(log_.symptoms.front());
    log_.symptoms.pop_front();
  }
}

/// Programs also print the errors that they handle, and then go on.
void LogParser::drop_handled() {
  const uint64_t slack =
      kSomeProgress + kProgressLine * std::max<size_t>(log_.highest_rank + 1, log_.endings.size());
  const uint64_t end = log_.launcher_saw_failure ? last_verdict_.progress : now_.progress;
  uint64_t last_exception = 0;
  for (const Symptom& symptom : log_.symptoms) {
    if (symptom.form != Form::kRemark) last_exception = std::max(last_exception, symptom.progress);
  }
  std::erase_if(log_.symptoms, [&](const Symptom& symptom) {
    const bool fatal =
        symptom.form == Form::kCrashStack || (symptom.form == Form::kException && symptom.source.rank >= 0);
    if (fatal) return false;
    // Ray Train reports every fatal error itself, and relays a worker's output late.
    const bool is_relayed = log_.rank_of_process.contains(symptom.source.process);
    if (!log_.launcher_saw_failure) return end >= symptom.progress + (is_relayed ? 1 : kSomeProgress);
    const bool from_the_top = symptom.text.traceback.contains("in <module>");
    return last_exception > symptom.progress + slack ||
           (!from_the_top && end > symptom.progress + kMuchProgress + slack);
  });
}

/// Takes out what came after that line.
AttemptLog LogParser::split_log(uint64_t last_line) {
  AttemptLog next{.rank_of_process = log_.rank_of_process,
                  .highest_rank = log_.highest_rank,
                  .has_world_size = log_.has_world_size,
                  .tasks_are_ranks = log_.tasks_are_ranks};
  std::ranges::stable_sort(log_.symptoms, {}, &Symptom::line);
  log_bytes_ = 0;
  for (; !log_.symptoms.empty() && log_.symptoms.back().line > last_line; log_.symptoms.pop_back()) {
    log_bytes_ += bytes_of(log_.symptoms.back());
    next.symptoms.push_front(std::move(log_.symptoms.back()));
  }
  std::erase_if(log_.endings, [&](const auto& entry) {
    return entry.second.line > last_line && next.endings.insert(entry).second;
  });
  return next;
}

/// Adds what the launcher and the scheduler said, where the workers said less.
void LogParser::complete(Diagnosis& diagnosis) {
  forget_nameless(diagnosis);
  if (const std::optional<Cause> announced = std::exchange(announced_, std::nullopt);
      announced && !announced->ranks.empty()) {
    replace_cause(diagnosis.root_cause, *announced);
    for (std::vector<int>* ranks : {&diagnosis.victims, &diagnosis.stopped}) {
      std::erase_if(*ranks, [&](int rank) { return std::ranges::binary_search(announced->ranks, rank); });
    }
  }
  std::optional<Cause>& cause = diagnosis.root_cause;
  const bool unexplained = !cause || cause->kind == Kind::kUnknown || cause->kind == Kind::kHang;
  if (const std::optional<Cause> stated = std::exchange(stated_, std::nullopt); stated && unexplained) {
    cause = stated;
    std::erase_if(diagnosis.victims, [&](int rank) { return std::ranges::contains(cause->ranks, rank); });
  }
  if (cause && cause->kind == Kind::kException && cause->ranks.empty() && !log_.launcher_saw_failure &&
      !own_summary_) {
    cause->evidence.insert(
        cause->evidence.begin(),
        "no launcher reports a failure, so the script may have handled this and ended well");
  }
  if (!cause && log_.launcher_saw_failure && log_.job.stop_signal == 0) {
    cause = recent_.signs_of_failure().value_or(
        Cause{.message = "the launcher reports a failure, and the log shows no cause"});
  }
  if (!diagnosis.root_cause && log_.job.oom_kills > 0) {
    diagnosis.root_cause = Cause{.kind = Kind::kOutOfMemory,
                                 .message = "Slurm reports an OOM kill",
                                 .hint = std::string(hint_for(Situation::kOomKilled))};
  }
}

/// Where runs were appended to one file: the last line before a rank that had died raised again, or before
/// another script raised.
std::optional<uint64_t> LogParser::end_of_earlier_run() {
  std::ranges::stable_sort(log_.symptoms, {}, &Symptom::line);
  std::optional<uint64_t> end;
  std::set<int> dead;
  const Symptom* before = nullptr;
  for (const Symptom& symptom : log_.symptoms) {
    const std::string_view script = script_of(symptom);
    if (script.empty()) continue;
    const bool again = symptom.source.rank >= 0 && dead.contains(symptom.source.rank);
    if (before != nullptr && (again || script != script_of(*before))) {
      end = last_verdict_.line > before->line && last_verdict_.line < symptom.line ? last_verdict_.line
                                                                                   : before->line;
      dead.clear();
    }
    dead.insert(symptom.source.rank);
    before = &symptom;
  }
  return end;
}

void LogParser::close_attempt(uint64_t last_line) {
  stacks_.flush(/*all=*/true);
  AttemptLog next = split_log(last_line);
  drop_handled();

  Evidence evidence = evidence_of(log_);
  Attempt attempt{.attempt = report_.attempts.empty() ? 0 : report_.attempts.back().attempt + 1};
  for (const NodeEvidence& node : evidence.nodes) {
    attempt.world_size = std::max(attempt.world_size, node.ranks.back().rank + 1);
  }
  const std::optional<Cause> odd = odd_one_out(log_, evidence);
  conclude(attempt, std::move(evidence));
  if (std::optional<Cause>& cause = attempt.diagnosis.root_cause;
      odd && cause && cause->kind == Kind::kUnknown) {
    cause = odd;
    std::erase(attempt.diagnosis.victims, odd->ranks[0]);
  }
  complete(attempt.diagnosis);
  if (report_.attempts.size() == kMostAttempts) {
    report_.attempts.erase(report_.attempts.begin() + kMostAttempts / 2, report_.attempts.end() - 8);
  }
  report_.attempts.push_back(std::move(attempt));
  abridge(report_);
  log_ = std::move(next);
  log_.launcher_saw_failure = last_verdict_.line > last_line;
  listed_ranks_.clear();
  failed_launchers_.clear();
  job_ended_ = false;
}

Report LogParser::finish() {
  stacks_.flush(/*all=*/true);
  const bool restarted =
      log_.launcher_saw_failure && !own_summary_ &&
      now_.progress - last_verdict_.progress >= (job_ended_ ? kMuchProgress : kSomeProgress) +
                                                    kProgressLine * std::min<size_t>(log_.endings.size(), 40);
  if (restarted) close_attempt(last_verdict_.line);
  if (const auto end = own_summary_ ? std::nullopt : end_of_earlier_run()) close_attempt(*end);
  const int stop_signal = log_.job.stop_signal;
  close_attempt(kEverything);
  Diagnosis& last = report_.attempts.back().diagnosis;
  if (own_summary_) {
    own_summary_->apply_to(last);
    report_.reason = own_summary_->reason();
  }
  if (!last.root_cause && !own_summary_ && stop_signal == 0) last.root_cause = recent_.signs_of_failure();
  const bool stopped = stop_signal != 0 && (!last.root_cause || last.root_cause->kind == Kind::kPreempted);
  if (stopped && report_.reason.empty()) report_.reason = "the launcher got " + os::signal_name(stop_signal);
  report_.outcome = last.root_cause ? Outcome::kFailed : Outcome::kSucceeded;
  report_.outcome = own_outcome_.value_or(stopped ? Outcome::kStopped : report_.outcome);
  return std::move(report_);
}

}  // namespace dtrain::report
