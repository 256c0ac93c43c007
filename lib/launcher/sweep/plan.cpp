#include "plan.hpp"

#include <ranges>
#include <regex>

#include <boost/hash2/xxhash.hpp>
#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/sweep/sweep.hpp"
#include "dtrain/launcher/translate/translate.hpp"

namespace dtrain::sweep {
namespace {

namespace fs = std::filesystem;
using options::CommandLine;

constexpr auto kOurs = options::Flag::Origin::kDtrain;
constexpr std::string_view kGroup = "Options";
constexpr auto kFlags = std::to_array<options::Flag>({
    {"trials", "N", kGroup, "How many settings to try (the whole grid, or 16 if some are drawn)", kOurs},
    {"slots", "N", kGroup, "Trials at a time (as many as there are GPUs, or else CPUs)", kOurs},
    {"metric", "NAME", kGroup, "What to compare (the evaluation's loss)", kOurs},
    {"mode", "min|max", kGroup, "Which is better (max for a name such as accuracy)", kOurs},
    {"grace", "N", kGroup, "Judge a trial first at its Nth report of the metric", kOurs},
    {"no-early-stopping", "", kGroup, "Run every trial to its end", kOurs},
    {"seed", "N", kGroup, "For the values that are drawn (0)", kOurs},
    {"json", "", kGroup, "Print the result as JSON", kOurs},
});

/// Trials run side by side, each on one node and with its own record.
constexpr std::array kNotForTrials{
    "detach", "hosts",        "hostfile",    "name",          "log-dir",      "report",      "redirects",
    "tee",    "metrics-port", "master-port", "rdzv-endpoint", "rdzv-backend", "numa-binding"};

bool sounds_like_a_gain(const std::string& metric) {
  static const std::regex kGain(
      "acc|psnr|ssim|auc|auroc|f1|iou|dice|bleu|rouge|precision|recall|reward|return|score|top_?\\d|"
      "(^|[^a-z])(m?ap|r2|win|mcc|ndcg|mrr)($|[^a-z])");
  const std::string name = to_lower(metric.substr(0, 100));
  return !name.contains("loss") && !name.contains("err") && std::regex_search(name, kGain);
}

Goal read_goal(const CommandLine& line) {
  Goal goal{.metrics = {"eval_loss", "val_loss", "loss", "train_loss"},
            .stops_early = !line.has("no-early-stopping")};
  if (line.has("metric")) goal.metrics = {line.text("metric")};
  goal.maximise = line.has("mode") ? line.text("mode") == "max" : sounds_like_a_gain(line.text("metric"));
  if (line.has("grace")) goal.grace = line.integer("grace", 1, 1, 1'000'000'000);
  return goal;
}

std::optional<int> read_count(const CommandLine& line, const char* flag) {
  return line.has(flag) ? std::optional(line.integer(flag, 1, 1, kMostTrials)) : std::nullopt;
}

const std::vector<std::string>& program_of(const CommandLine& line) {
  if (line.program().empty()) {
    throw UsageError("name a script or a job file to sweep. See `dtrain sweep --help`.");
  }
  return line.program();
}

}  // namespace

std::span<const options::Flag> flags() { return kFlags; }

Plan::Plan(const CommandLine& line, const os::Environment& environment)
    : given_(line),
      launch_(line),
      sets_threads_(!environment.contains("OMP_NUM_THREADS")),
      space_(program_of(line)),
      points_(space_.draw(read_count(line, "trials"),
                          line.integer("seed", 0, 0, std::numeric_limits<int>::max()))),
      goal_(read_goal(line)),
      slots_(read_count(line, "slots")),
      prints_json_(line.has("json")) {
  for (const char* flag : kNotForTrials) {
    if (line.has(flag)) throw line.error(flag, "a sweep's trials cannot share it. Drop it.");
  }
  os::Environment translated = environment;
  translate::apply(launch_, translated);
  std::ranges::set_difference(translated, environment, std::inserter(variables_, variables_.end()));
  if (launch_.text("nnodes", "1") != "1" || launch_.has("hosts") || launch_.has("hostfile")) {
    throw UsageError("each trial of a sweep runs on one node, and these flags or their file name several");
  }
  if (variables_.contains("CUDA_VISIBLE_DEVICES")) {
    throw UsageError("a sweep gives each trial its GPUs. To keep it to some, set CUDA_VISIBLE_DEVICES");
  }
  workers_ = launch_.integer("nproc-per-node", 1, 1, rendezvous::kMaxWorkersPerNode);
  launch_.set("nproc-per-node", std::to_string(workers_));
  launch_.set("standalone", "");
  launch_.set("redirects", "3");

  const options::Program program = options::read_settings(launch_, translated).program;
  if (!program.obstacle.empty()) throw UsageError("{}", program.obstacle);
  is_engine_ = program.kind == options::Program::Kind::kEngine;
  folder_ = choose_folder(line);
}

fs::path Plan::choose_folder(const CommandLine& line) const {
  std::vector<std::string> identity = line.words();
  for (const char* flag : {"metric", "grace", "seed"}) identity.push_back(line.text(flag));
  identity.push_back(fmt::format("{} {}", goal_.maximise, goal_.stops_early));
  const fs::path program = line.program().front();
  identity.push_back(read_file(program).value_or(""));
  boost::hash2::xxhash_64 hash;
  for (const std::string& part : identity) hash.update(part.c_str(), part.size() + 1);

  fs::path parent = "runs";
  for (std::string_view word : line.program()) {
    if (is_engine_ && skip(word, "output=")) parent = word;
  }
  return parent / fmt::format("sweep-{:.40}-{:08x}", program.stem().native(), hash.result() >> 32);
}

fs::path Plan::folder_of(size_t trial) const { return folder_ / fmt::format("trial-{}", trial + 1); }

std::vector<std::string> Plan::program_at(size_t trial, const fs::path& folder) const {
  constexpr std::string_view kMacro = "${trial_dir}";
  std::vector<std::string> program = space_.words_at(points_[trial]);
  for (std::string& word : program) {
    for (size_t at = 0; (at = word.find(kMacro, at)) != kNowhere; at += folder.native().size()) {
      word.replace(at, kMacro.size(), folder.native());
    }
  }
  return program;
}

options::attachment::LaunchRequest Plan::launch_request(size_t trial, const TrialSlot& slot) const {
  const fs::path folder = absolute(folder_of(trial));
  CommandLine line = launch_;
  line.set("log-dir", folder / "logs");
  line.set("name", fmt::format("{}-{}", folder_.filename().native(), trial + 1));
  std::vector<std::string> program = program_at(trial, folder);
  if (is_engine_) program.push_back("output=" + folder.native());

  options::attachment::LaunchRequest launch_request{.folder = fs::current_path(),
                                                    .variables = variables_,
                                                    .words = line.words_with(program),
                                                    .cpus = slot.cpus};
  launch_request.variables[channel::kTrialVariable] = folder;
  if (sets_threads_) launch_request.variables.try_emplace("OMP_NUM_THREADS", std::to_string(slot.threads));
  if (!slot.gpus.empty()) {
    launch_request.variables["CUDA_VISIBLE_DEVICES"] = fmt::to_string(fmt::join(slot.gpus, ","));
  }
  return launch_request;
}

std::string Plan::command_to_repeat(size_t trial) const {
  const fs::path folder = folder_of(trial) / "again";
  const std::vector<std::string> program = program_at(trial, folder);
  std::vector<std::string> words = given_.words_with(program);
  if (!program.front().starts_with('-')) words.erase(std::ranges::find(words, "--"));
  const bool names_folder = program != space_.words_at(points_[trial]);
  return fmt::format("{}dtrain launch {}",
                     names_folder ? "mkdir -p " + shell_quoted(folder.native()) + " && " : "",
                     fmt::join(words | std::views::transform(shell_quoted), " "));
}

}  // namespace dtrain::sweep
