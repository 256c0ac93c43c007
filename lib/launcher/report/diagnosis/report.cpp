#include "dtrain/launcher/report/diagnosis/report.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "dtrain/launcher/report/diagnosis/strings.hpp"

namespace dtrain::report {
namespace {

constexpr size_t kKeptRanks = 256;
constexpr size_t kRanksWithText = 32;
constexpr size_t kLongestStack = size_t{32} << 10;
constexpr size_t kKeptKernelLines = 16;
constexpr size_t kFirstWholeAttempts = 2;
constexpr size_t kLastWholeAttempts = 8;
constexpr size_t kFirstListedAttempts = 50;
constexpr size_t kMostListedAttempts = 200;
constexpr size_t kAbridgedListLength = 64;
constexpr size_t kAbridgedMessage = 300;

/// The ranks in order of interest: one of each role first, so that no long list crowds out another.
std::vector<int> by_interest(const Diagnosis& diagnosis, const Evidence& evidence) {
  std::vector<const std::vector<int>*> lists;
  if (diagnosis.root_cause) lists.push_back(&diagnosis.root_cause->ranks);
  for (const Cause& cause : diagnosis.other_causes) lists.push_back(&cause.ranks);
  lists.insert(lists.end(), {&diagnosis.victims, &diagnosis.stopped});
  std::vector<int> order;
  for (const auto* list : lists) {
    if (!list->empty()) order.push_back(list->front());
  }
  for (const auto* list : lists) order.insert(order.end(), list->begin(), list->end());
  for (const NodeEvidence& node : evidence.nodes) {
    for (const RankEvidence& rank : node.ranks) order.push_back(rank.rank);
  }
  return order;
}

std::unordered_set<int> first_distinct(const std::vector<int>& order, size_t count) {
  std::unordered_set<int> chosen;
  for (auto rank = order.begin(); rank != order.end() && chosen.size() < count; ++rank) chosen.insert(*rank);
  return chosen;
}

void cut_text(RankEvidence& rank, bool keep) {
  const auto cut = [&](std::string& text) { text = keep ? shortened(text, kLongestStack) : std::string(); };
  cut(rank.crash_stack);
  cut(rank.stderr_tail);
  if (rank.exception) {
    cut(rank.exception->traceback);
    rank.exception->message = shortened(rank.exception->message, keep ? kLongestStack : kAbridgedMessage);
  }
  if (!keep) rank.sample.reset();
  if (!rank.sample) return;
  cut(rank.sample->stack);
  cut(rank.sample->handled);
  if (rank.sample->handling) {
    cut(rank.sample->handling->message);
    cut(rank.sample->handling->traceback);
  }
  for (channel::Collective& collective : rank.sample->collectives) collective.members = std::vector<int>();
}

void cut_list(std::vector<int>& ranks) {
  ranks.resize(std::min(ranks.size(), kAbridgedListLength));
  ranks.shrink_to_fit();
}

void abridge(Attempt& attempt) {
  attempt.abridged = true;
  attempt.waiting.reset();
  attempt.nodes = std::vector<NodeEvidence>();
  Diagnosis& diagnosis = attempt.diagnosis;
  diagnosis.other_causes = std::vector<Cause>();
  cut_list(diagnosis.victims);
  cut_list(diagnosis.stopped);
  if (!diagnosis.root_cause) return;
  const Cause whole = *std::exchange(diagnosis.root_cause, std::nullopt);
  diagnosis.root_cause = Cause{.kind = whole.kind,
                               .ranks = whole.ranks,
                               .message = shortened(first_line(whole.message), kAbridgedMessage),
                               .exit_code = whole.exit_code};
  cut_list(diagnosis.root_cause->ranks);
}

}  // namespace

JobFigures figures_of(const std::vector<NodeEvidence>& nodes) {
  JobFigures job;
  std::vector<double> rates;
  for (const NodeEvidence& node : nodes) {
    for (const RankEvidence& rank : node.ranks) {
      const RankFigures& own = rank.figures;
      if (!node.lost.empty()) continue;
      if (own.steps_per_second) rates.push_back(*own.steps_per_second);
      if (own.seconds_since_step) {
        job.seconds_since_step = std::min(*own.seconds_since_step, job.seconds_since_step.value_or(INFINITY));
      }
      job.most_memory_bytes = std::max(job.most_memory_bytes, own.memory_bytes.value_or(0));
    }
  }
  std::ranges::sort(rates);
  if (!rates.empty()) job.steps_per_second = rates[rates.size() / 2];
  return job;
}

bool started_warm(const std::vector<NodeEvidence>& nodes) {
  return !nodes.empty() && std::ranges::all_of(nodes, [](const NodeEvidence& node) {
    return std::ranges::all_of(node.ranks, &RankEvidence::warm);
  });
}

void conclude(Attempt& attempt, Evidence evidence) {
  attempt.diagnosis = diagnose(evidence);
  attempt.warm = started_warm(evidence.nodes);
  const auto cut_stack = [](Cause& cause) { cause.traceback = shortened(cause.traceback, kLongestStack); };
  if (attempt.diagnosis.root_cause) cut_stack(*attempt.diagnosis.root_cause);
  if (attempt.waiting) cut_stack(*attempt.waiting);
  std::ranges::for_each(attempt.diagnosis.other_causes, cut_stack);

  const std::vector<int> order = by_interest(attempt.diagnosis, evidence);
  const auto kept = first_distinct(order, kKeptRanks);
  const auto with_text = first_distinct(order, kRanksWithText);
  attempt.nodes.clear();
  for (NodeEvidence& node : evidence.nodes) {
    std::erase_if(node.ranks, [&](const RankEvidence& rank) { return !kept.contains(rank.rank); });
    if (node.ranks.empty()) continue;
    for (RankEvidence& rank : node.ranks) cut_text(rank, with_text.contains(rank.rank));
    node.kernel_lines.resize(std::min(node.kernel_lines.size(), kKeptKernelLines));
    attempt.nodes.push_back(node);  // A copy holds no spare capacity.
  }
}

void abridge(Report& report) {
  for (size_t index = kFirstWholeAttempts; index + kLastWholeAttempts < report.attempts.size(); ++index) {
    if (!report.attempts[index].abridged) abridge(report.attempts[index]);
  }
}

std::string_view ending_name(const Attempt& attempt) {
  return attempt.diagnosis.root_cause ? name_of(attempt.diagnosis.root_cause->kind) : "resize";
}

void DroppedAttempts::add(const Attempt& attempt) {
  ++endings[std::string(ending_name(attempt))];
  lost_seconds += attempt.lost_seconds.value_or(0);
}

int DroppedAttempts::count() const {
  return std::ranges::fold_left(endings | std::views::values, 0, std::plus());
}

void drop_middle_attempts(Report& report) {
  while (report.attempts.size() > kMostListedAttempts) {
    report.dropped.add(report.attempts[kFirstListedAttempts]);
    report.attempts.erase(report.attempts.begin() + kFirstListedAttempts);
  }
}

}  // namespace dtrain::report
