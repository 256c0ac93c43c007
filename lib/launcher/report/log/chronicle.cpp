#include "chronicle.hpp"

#include <algorithm>
#include <csignal>
#include <limits>
#include <utility>

#include "../signatures.hpp"
#include "../strings.hpp"
#include "dtrain/launcher/os/signal_names.hpp"

namespace dtrain::report {
namespace {

using Form = Utterance::Form;

constexpr size_t kSceneBytesWithStacks = size_t{8} << 20;
constexpr size_t kMostSceneBytes = size_t{24} << 20;
constexpr size_t kMostProcesses = 65536;
constexpr size_t kMostAttempts = 4096;
constexpr size_t kLongestRecentLine = 400;
constexpr size_t kLongestRemark = 1024;
constexpr uint64_t kEverything = std::numeric_limits<uint64_t>::max();
/// So much progress shows that the job outlived an error; ranks' buffered output may explain less.
constexpr uint64_t kSomeProgress = 2 * kProgressLine;
constexpr uint64_t kMuchProgress = 50 * kProgressLine;

size_t bytes_of(const Utterance& utterance) {
  return sizeof utterance + utterance.text.message.size() + utterance.text.traceback.size();
}

int number_after(std::string_view text, std::string_view marker, int otherwise = -1) {
  return static_cast<int>(
      std::clamp<int64_t>(leading_number(after(text, marker)).value_or(otherwise), -1, 9'999'999));
}

/// "E0102 14:07:23.682000 8633 api.py:1002] failed…" comes from the launcher 8633. Empty for older releases.
std::string launcher_of(const Source& source, std::string_view text) {
  if (text.size() < 2 || text[0] != 'E' || !is_digit(text[1])) return "";
  return std::to_string(source.task) + ' ' + std::string(after(after(text, " "), " ", " ").substr(0, 20));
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

Chronicle::Chronicle()
    : speech_([this](Utterance utterance, int recorded_for) { hear(std::move(utterance), recorded_for); }) {}

void Chronicle::read(const Source& source, std::string_view text) {
  ++now_.line;
  scene_.highest_rank = std::max(scene_.highest_rank, source.rank);
  if (in_own_summary_ && own_summary_->read(text)) return;
  in_own_summary_ = false;
  const Marked marked = marker_of(text);
  if (marked.marker == Marker::kNone && speech_.idle()) {
    read_output(source, text);
    return;
  }
  if (marked.marker == Marker::kEntryTraceback) {
    speech_.expect_quoted(source, entry_pid_);
    return;
  }
  // A traceback's last line may be marked too.
  if (speech_.read(source, text, marked, now_)) last_event_ = now_;
  if (marked.marker != Marker::kNone) {
    read_marked(source, text, marked);
  } else if (last_event_.line != now_.line) {
    read_output(source, text);
  }
}

void Chronicle::read_output(const Source& source, std::string_view text) {
  // A log that was cut, or whose repeated lines Ray dropped, may lack the header of a traceback.
  const bool after_frame = recent_[(recent_count_ - 1) % recent_.size()].text.starts_with("  ");
  if (after_frame && surely_exception(text)) {
    hear_line(Form::kException, source, text);
    return;
  }
  if (const Match match = recognise(text); match.meaning != Meaning::kNone) {
    hear_line(Form::kRemark, source, match.line);
    return;
  }
  const uint64_t horizon = 2 * kMuchProgress + 4 * kProgressLine * (scene_.highest_rank + 1);
  if (last_event_.line > 0 && now_.progress - last_event_.progress < horizon) {
    now_.progress += progress_in(text);
  }
  Line& recent = recent_[recent_count_++ % recent_.size()];
  recent.source = source;
  recent.text = text.substr(0, kLongestRecentLine);
}

Ending& Chronicle::ending_of(int pid) {
  if (scene_.endings.size() >= kMostProcesses) scene_.endings.erase(scene_.endings.begin());
  return scene_.endings.try_emplace(pid, Ending{.line = now_.line}).first->second;
}

void Chronicle::read_marked(const Source& source, std::string_view text, Marked marked) {
  if (marked.marker == Marker::kRemark) hear_line(Form::kRemark, source, text);
  read_torchrun(source, text, marked);
  read_parent(source, text, marked);
  read_slurm(text, marked);
  read_dtrain(text, marked);
}

void Chronicle::read_torchrun(const Source& source, std::string_view text, Marked marked) {
  switch (marked.marker) {
    case Marker::kSignalled:
      scene_.tasks_are_ranks = false;
      ending_of(marked.number).signalled_at = now_.line;
      break;
    case Marker::kKilled:
      ending_of(marked.number).killed = true;
      break;
    case Marker::kFailed:
      read_failure(source, text, marked.number);
      break;
    case Marker::kEntryHost:
      entry_.host = trim(after(text, "host      : ")).substr(0, 255);
      break;
    case Marker::kEntryRank:
      entry_.source = {.rank = marked.number, .local_rank = number_after(text, "local_rank: ")};
      break;
    case Marker::kEntryExit: {
      if (entry_.source.rank < 0) break;
      Ending& ending = ending_of(entry_pid_ = number_after(text, "pid: "));
      ending.source = std::exchange(entry_.source, {});
      ending.host = entry_.host;
      ending.code = marked.number;
      scene_.tasks_are_ranks = false;
      job_ended_ = true;
      note_failure();
      break;
    }
    case Marker::kLauncherSignalled:
      scene_.job.stop_signal = number_after(text, "Received ", os::signal_named_in(text));
      break;
    default:
      break;
  }
}

/// What torch.multiprocessing.spawn and Ray's driver say of their workers.
void Chronicle::read_parent(const Source& source, std::string_view text, Marked marked) {
  switch (marked.marker) {
    case Marker::kSpawnedExit: {
      const int signal = os::signal_named_in(text);
      ending_of(-2 - marked.number) = {.source = {.rank = marked.number},
                                       .code = signal != 0 ? -signal : number_after(text, "exit code ", 1),
                                       .line = now_.line};
      [[fallthrough]];
    }
    case Marker::kRayError:
    case Marker::kRankOfNextTraceback:
      job_ended_ = true;
      note_failure();
      break;
    case Marker::kRankOfProcess:
      if (scene_.rank_of_process.size() >= kMostProcesses) scene_.rank_of_process.clear();
      if (const int pid = number_after(text, "pid=", source.process); pid >= 0) {
        scene_.rank_of_process[pid] = marked.number;
      }
      scene_.highest_rank = std::max(scene_.highest_rank, marked.number);
      break;
    default:
      break;
  }
}

void Chronicle::read_slurm(std::string_view text, Marked marked) {
  switch (marked.marker) {
    case Marker::kCancelled:
      // Slurm also cancels what is left of a step that has failed.
      if (!scene_.launcher_saw_failure) scene_.job.stop_signal = SIGTERM;
      if (!scene_.launcher_saw_failure) report_.reason = shortened(trim(after(text, "*** ", "*")), 200);
      break;
    case Marker::kNodeFailure:
      scene_.job.lost = "Slurm reports a node failure";
      break;
    case Marker::kOomKill:
      scene_.job.oom_kills = 1;
      break;
    case Marker::kTasksEnded:
      read_tasks(text);
      break;
    default:
      break;
  }
}

void Chronicle::read_dtrain(std::string_view text, Marked marked) {
  switch (marked.marker) {
    case Marker::kOwnStop:
      announced_ = cause_in_headline(after(text.substr(0, text.rfind(';')), "dtrain: "));
      if (!announced_->ranks.empty()) note_failure();
      break;
    case Marker::kOwnRestart:
      if (marked.number > 1) close_attempt(kEverything);
      break;
    case Marker::kOwnSummary:
      own_summary_.emplace();
      in_own_summary_ = true;
      own_outcome_ = text.contains("job failed") ? Outcome::kFailed : Outcome::kStopped;
      if (text.contains("job succeeded")) own_outcome_ = Outcome::kSucceeded;
      if (own_outcome_ == Outcome::kFailed) note_failure();
      break;
    default:
      break;
  }
}

/// Each launcher fails once in an attempt, and the job makes no progress between their failures.
void Chronicle::read_failure(const Source& source, std::string_view text, int code) {
  speech_.flush(/*all=*/true);
  const std::string launcher = launcher_of(source, text);
  const bool went_on = now_.progress - last_verdict_.progress > kMuchProgress;
  const bool again =
      failed_launchers_.contains(launcher) &&
      (!launcher.empty() || (!job_ended_ && now_.progress - last_verdict_.progress >= kSomeProgress));
  if (scene_.launcher_saw_failure && (again || went_on)) close_attempt(last_verdict_.line);
  if (failed_launchers_.size() < kMostProcesses) failed_launchers_.insert(launcher);
  Ending& ending = ending_of(number_after(text, "(pid: "));
  ending.source = {.local_rank = number_after(text, "local_rank: ")};
  ending.code = code;
  scene_.tasks_are_ranks = false;
  note_failure();
}

/// "srun: error: gpu-07: tasks 0-3: Exited with exit code 1"
void Chronicle::read_tasks(std::string_view text) {
  if (!scene_.tasks_are_ranks) return;
  const std::string_view how = after(after(text, ": task"), ": ");
  const int signal = how.starts_with("Out Of Memory") ? SIGKILL : os::signal_named_in(how);
  if (how.starts_with("Out Of Memory")) scene_.job.oom_kills = 1;
  for (const int task : listed_numbers(after(after(text, ": task"), " "))) {
    Ending& ending = ending_of(-2 - task);
    ending.source = {.rank = task};
    ending.host = after(text, "error: ", ":").substr(0, 255);
    ending.code = signal != 0 ? -signal : number_after(how, "exit code ", 1);
    if (signal == SIGTERM && scene_.launcher_saw_failure) ending.signalled_at = now_.line;
  }
  job_ended_ = true;
  note_failure();
}

void Chronicle::note_failure() {
  last_verdict_ = last_event_ = now_;
  if (std::exchange(scene_.launcher_saw_failure, true)) return;
  for (size_t index = recent_count_ - std::min(recent_count_, recent_.size()); index < recent_count_;
       ++index) {
    const Line& line = recent_[index % recent_.size()];
    if (progress_in(line.text) == 1) scene_.last_output[line.source] += line.text + '\n';
  }
}

/// A launcher reports its workers' failure with an exception of its own.
bool Chronicle::is_launchers_own(const Utterance& utterance) {
  const std::string_view message = utterance.text.message;
  const std::string_view type = message.substr(0, message.find(':'));
  if (type.ends_with("SignalException")) {
    if (scene_.job.stop_signal == 0) scene_.job.stop_signal = number_after(message, "got signal: ", SIGTERM);
    return true;
  }
  const bool accelerate = type.ends_with("CalledProcessError") &&
                          utterance.text.traceback.contains("accelerate/commands/launch.py");
  if (accelerate && scene_.endings.empty()) {
    const int signal = os::signal_named_in(after(message, "died with"));
    ending_of(-2) = {.source = {.rank = 0},
                     .code = signal != 0 ? -signal : number_after(message, "exit status ", 1),
                     .line = now_.line};
  }
  const auto wrappers = {"ChildFailedError", "TrainingFailedError",    "TuneError",
                         "WorkerGroupError", "ProcessExitedException", "ProcessRaisedException"};
  const bool own =
      accelerate || std::ranges::any_of(wrappers, [&](const char* name) { return type.ends_with(name); });
  if (own || type.starts_with("ray.")) {
    job_ended_ = true;
    note_failure();
  }
  return own;
}

void Chronicle::hear_line(Form form, const Source& source, std::string_view text) {
  last_event_ = now_;
  hear({.form = form,
        .source = source,
        .text = {.message = shortened(text, kLongestRemark)},
        .line = now_.line,
        .progress = now_.progress},
       0);
}

void Chronicle::hear(Utterance utterance, int recorded_for) {
  std::string& message = utterance.text.message;
  message.resize(std::min(message.size(), message.find(" [repeated ")));  // Ray's note.
  if (utterance.form == Form::kException && recorded_for == 0 && is_launchers_own(utterance)) return;
  if (scene_bytes_ > kSceneBytesWithStacks && recognise(message).meaning >= Meaning::kTimedOut) {
    utterance.text.traceback = std::string();
  }
  if (recorded_for != 0) {
    if (scene_.endings.size() > 256) utterance.text.traceback = std::string();
    ending_of(recorded_for).recorded = std::move(utterance.text);
    return;
  }
  scene_bytes_ += bytes_of(utterance);
  scene_.utterances.push_back(std::move(utterance));
  while (scene_bytes_ > kMostSceneBytes) {
    scene_bytes_ -= bytes_of(scene_.utterances.front());
    scene_.utterances.pop_front();
  }
}

/// Programs also print the errors that they handle, and then go on.
void Chronicle::drop_handled() {
  const uint64_t slack =
      kSomeProgress + kProgressLine * std::max<size_t>(scene_.highest_rank + 1, scene_.endings.size());
  const uint64_t end = scene_.launcher_saw_failure ? last_verdict_.progress : now_.progress;
  uint64_t last_exception = 0;
  for (const Utterance& utterance : scene_.utterances) {
    if (utterance.form != Form::kRemark) last_exception = std::max(last_exception, utterance.progress);
  }
  std::erase_if(scene_.utterances, [&](const Utterance& utterance) {
    const bool fatal = utterance.form == Form::kCrashStack ||
                       (utterance.form == Form::kException && utterance.source.rank >= 0);
    if (fatal) return false;
    if (!scene_.launcher_saw_failure) return end >= utterance.progress + kSomeProgress;
    const bool from_the_top = utterance.text.traceback.contains("in <module>");
    return last_exception > utterance.progress + slack ||
           (!from_the_top && end > utterance.progress + kMuchProgress + slack);
  });
}

/// Takes out what came after that line.
Scene Chronicle::split_scene(uint64_t last_line) {
  Scene next{.rank_of_process = scene_.rank_of_process,
             .highest_rank = scene_.highest_rank,
             .tasks_are_ranks = scene_.tasks_are_ranks};
  std::ranges::stable_sort(scene_.utterances, {}, &Utterance::line);
  scene_bytes_ = 0;
  for (; !scene_.utterances.empty() && scene_.utterances.back().line > last_line;
       scene_.utterances.pop_back()) {
    scene_bytes_ += bytes_of(scene_.utterances.back());
    next.utterances.push_front(std::move(scene_.utterances.back()));
  }
  std::erase_if(scene_.endings, [&](const auto& entry) {
    return entry.second.line > last_line && next.endings.insert(entry).second;
  });
  return next;
}

/// Adds what the launcher and the scheduler said, where the workers said less.
void Chronicle::complete(Diagnosis& diagnosis) {
  forget_nameless(diagnosis);
  if (const std::optional<Cause> announced = std::exchange(announced_, std::nullopt);
      announced && !announced->ranks.empty()) {
    overrule(diagnosis.root_cause, *announced);
    for (std::vector<int>* ranks : {&diagnosis.victims, &diagnosis.stopped}) {
      std::erase_if(*ranks, [&](int rank) { return std::ranges::binary_search(announced->ranks, rank); });
    }
  }
  if (!diagnosis.root_cause && scene_.launcher_saw_failure && scene_.job.stop_signal == 0) {
    diagnosis.root_cause = Cause{.message = "the launcher reports a failure, and the log shows no cause"};
  }
  if (!diagnosis.root_cause && scene_.job.oom_kills > 0) {
    diagnosis.root_cause = Cause{.kind = Kind::kOutOfMemory,
                                 .message = "Slurm reports an OOM kill",
                                 .hint = std::string(hint_for(Situation::kOomKilled))};
  }
}

void Chronicle::close_attempt(uint64_t last_line) {
  speech_.flush(/*all=*/true);
  Scene next = split_scene(last_line);
  drop_handled();

  Evidence evidence = evidence_of(scene_);
  Attempt attempt{.attempt = report_.attempts.empty() ? 0 : report_.attempts.back().attempt + 1};
  for (const NodeEvidence& node : evidence.nodes) {
    attempt.world_size = std::max(attempt.world_size, node.ranks.back().rank + 1);
  }
  conclude(attempt, std::move(evidence));
  complete(attempt.diagnosis);
  if (report_.attempts.size() == kMostAttempts) {
    report_.attempts.erase(report_.attempts.begin() + kMostAttempts / 2, report_.attempts.end() - 8);
  }
  report_.attempts.push_back(std::move(attempt));
  abridge(report_);
  scene_ = std::move(next);
  failed_launchers_.clear();
  job_ended_ = false;
}

Report Chronicle::finish() {
  speech_.flush(/*all=*/true);
  const bool restarted =
      scene_.launcher_saw_failure && !job_ended_ && !own_summary_ &&
      now_.progress - last_verdict_.progress >= kSomeProgress + kProgressLine * scene_.endings.size();
  if (restarted) close_attempt(last_verdict_.line);
  const int stop_signal = scene_.job.stop_signal;
  close_attempt(kEverything);
  Diagnosis& last = report_.attempts.back().diagnosis;
  if (own_summary_) {
    own_summary_->apply_to(last);
    report_.reason = own_summary_->reason();
  }
  const bool stopped = stop_signal != 0 && (!last.root_cause || last.root_cause->kind == Kind::kPreempted);
  if (stopped && report_.reason.empty()) report_.reason = "the launcher got " + os::signal_name(stop_signal);
  report_.outcome = last.root_cause ? Outcome::kFailed : Outcome::kSucceeded;
  report_.outcome = own_outcome_.value_or(stopped ? Outcome::kStopped : report_.outcome);
  return std::move(report_);
}

}  // namespace dtrain::report
