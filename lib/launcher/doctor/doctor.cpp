#include "dtrain/launcher/doctor/doctor.hpp"

#include <sys/statvfs.h>

#include <array>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/health/reading.hpp"
#include "dtrain/launcher/options/engine.hpp"
#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/os/capture.hpp"
#include "dtrain/launcher/os/gpus.hpp"
#include "dtrain/launcher/os/network.hpp"
#include "dtrain/launcher/os/processes.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"

namespace dtrain::doctor {
namespace {

#include <fmt/format.h>

#include "trial.inc"

using Verdict = CheckResult::Verdict;

constexpr double kTrialSeconds = 120;

CheckResult check_gpus(const std::vector<os::Gpu>& gpus) {
  if (gpus.empty()) return {"GPUs", Verdict::kGood, "none visible; jobs run on the CPU"};
  return {"GPUs", Verdict::kGood, fmt::format("{} x {}", gpus.size(), gpus.front().name)};
}

std::vector<CheckResult> check_hardware(const os::Environment& environment) {
  constexpr double kPatienceSeconds = 30;
  if (!health::has_nvml()) return {};
  const std::string output =
      os::capture({os::own_executable(), health::kReaderCommand}, environment, kPatienceSeconds).output;
  const auto reading = health::decode_reading(split(output, '\n').front());
  if (!reading) return {{"GPU", Verdict::kFailure, "NVML does not answer. Check nvidia-smi."}};
  std::vector<CheckResult> findings;
  for (const health::GpuReading& gpu : reading->gpus) {
    CheckResult& finding = findings.emplace_back("GPU", Verdict::kGood, report::describe(gpu.figures));
    if (gpu.ecc_errors > 0U) finding.text += ", " + counted(*gpu.ecc_errors, "uncorrectable ECC error");
    if (gpu.ecc_errors > 0U || !gpu.figures.throttled_by.empty()) finding.verdict = Verdict::kWarning;
    if (!gpu.figures.failure.empty()) finding.verdict = Verdict::kFailure;
  }
  for (const auto& [port, active] : reading->ports) {
    findings.emplace_back("InfiniBand", active ? Verdict::kGood : Verdict::kWarning,
                          fmt::format("port {} is {}", port, active ? "active" : "down"));
  }
  return findings;
}

CheckResult check_shared_memory() {
  constexpr uint64_t kWantedMib = 1024;
  struct statvfs shm{};
  if (::statvfs("/dev/shm", &shm) != 0) {
    return {"/dev/shm", Verdict::kFailure, error_text() + ". Mount a tmpfs there."};
  }
  const uint64_t free_mib = (shm.f_bavail * shm.f_frsize) >> 20;
  if (free_mib >= kWantedMib) return {"/dev/shm", Verdict::kGood, fmt::format("{} MiB free", free_mib)};
  return {"/dev/shm", Verdict::kWarning,
          fmt::format(
              "only {} MiB free, so data loaders and NCCL may die of SIGBUS. In Docker, add --shm-size=8g.",
              free_mib)};
}

CheckResult check_descriptors() {
  constexpr uint64_t kWanted = 4096;
  const uint64_t limit = os::raise_descriptor_limit();
  if (limit >= kWanted) return {"open files", Verdict::kGood, fmt::format("{} for each worker", limit)};
  return {"open files", Verdict::kWarning,
          fmt::format("only {} for each worker, which data loaders can use up. Raise it: ulimit -n 65536.",
                      limit)};
}

CheckResult check_host_name() {
  const std::string name = os::host_name();
  const std::vector<os::Address> addresses = os::resolve(name);
  const auto outside = std::ranges::find(addresses, false, &os::Address::is_loopback);
  if (outside != addresses.end()) {
    return {"host name", Verdict::kGood, fmt::format("{} is {}", name, outside->to_string())};
  }
  return {"host name", Verdict::kWarning,
          fmt::format("{} {} here. If other nodes cannot resolve it, give them this node's address instead.",
                      name, addresses.empty() ? "does not resolve" : "resolves only to loopback")};
}

CheckResult check_engine(os::Environment environment) try {
  options::prepare_engine(environment);
  return {"engine", Verdict::kGood,
          fmt::format("built for LibTorch {}", options::engine_libtorch_version().value())};
} catch (const Error& error) {
  return {"engine", Verdict::kWarning, error.what()};
}

/// The trial prints a fact for each stage that it passes, and dtrain's summary says why it got no further.
std::vector<CheckResult> run_trial(os::Environment environment, bool has_gpus) {
  std::erase_if(environment, [](const auto& entry) {
    return entry.first.starts_with("PET_") || entry.first.starts_with("SLURM_");
  });
  const std::string python = options::choose_python(environment).path;
  const os::Captured trial =
      os::capture({os::own_executable(), "launch", "--nproc-per-node=2", "--log-dir=/dev/null", "--no-python",
                   python, "-u", "-c", std::string(kEmbeddedFiles[0].second)},
                  environment, kTrialSeconds);
  std::map<std::string_view, std::string_view> facts;
  for (const std::string_view line : split(trial.output, '\n')) {
    if (const auto fact = line.starts_with("fact ") ? split_once(line.substr(5), ' ') : std::nullopt) {
      facts.insert(*fact);
    }
  }
  const size_t summary = trial.output.rfind("  Root cause");
  const std::string why = "\n" + trial.output.substr(summary == std::string::npos ? 0 : summary);

  if (!facts.contains("python")) return {{"Python", Verdict::kFailure, python + " does not run:" + why}};
  std::vector<CheckResult> findings{
      {"Python", Verdict::kGood, fmt::format("{} ({})", facts["python"], python)}};
  if (!facts.contains("torch")) {
    findings.push_back(
        {"torch", Verdict::kFailure, "it does not import. Install it, or activate its environment." + why});
    return findings;
  }
  findings.push_back({"torch", Verdict::kGood, std::string(facts["torch"])});
  if (facts.contains("nccl")) {
    findings.push_back({"NCCL", Verdict::kGood, std::string(facts["nccl"])});
  } else {
    findings.push_back(
        has_gpus ? CheckResult{"NCCL", Verdict::kWarning,
                               "this torch has none. Install a CUDA build to use the GPUs."}
                 : CheckResult{"NCCL", Verdict::kGood, "not in this torch, and not needed without GPUs"});
  }
  findings.push_back(
      trial.succeeded
          ? CheckResult{"all-reduce", Verdict::kGood,
                        fmt::format("two ranks agree, over {}", facts["all-reduce"])}
          : CheckResult{"all-reduce", Verdict::kFailure, "two ranks could not add their numbers:" + why});
  return findings;
}

}  // namespace

std::vector<CheckResult> examine(const os::Environment& environment) {
  std::vector<CheckResult> findings{check_descriptors(), check_shared_memory(), check_host_name()};
  std::vector<os::Gpu> gpus;
  try {
    gpus = os::visible_gpus();
    findings.push_back(check_gpus(gpus));
  } catch (const Error& error) {
    findings.push_back({"GPUs", Verdict::kFailure, error.what()});
  }
  findings.append_range(check_hardware(environment));
  findings.push_back(check_engine(environment));
  try {
    std::ranges::move(run_trial(environment, !gpus.empty()), std::back_inserter(findings));
  } catch (const UsageError& error) {
    findings.push_back({"Python", Verdict::kFailure, error.what()});
  }
  return findings;
}

std::string show(const std::vector<CheckResult>& findings) {
  constexpr std::array kVerdicts{"ok", "warning", "FAILED"};
  std::string text;
  for (const CheckResult& finding : findings) {
    text += fmt::format("{:<8} {:<11} {}\n", kVerdicts.at(static_cast<size_t>(finding.verdict)),
                        finding.subject, report::printable(trim(finding.text)));
  }
  return text;
}

}  // namespace dtrain::doctor
