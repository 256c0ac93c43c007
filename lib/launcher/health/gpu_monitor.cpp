#include "dtrain/launcher/health/gpu_monitor.hpp"

#include <fcntl.h>

#include <array>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/pipe.hpp"

namespace dtrain::health {
namespace {

/// NVML takes seconds to start on GPUs that are not in persistence mode.
constexpr double kAnswerSeconds = 10;
constexpr double kReleaseSeconds = 30;
constexpr double kRetrySeconds = 0.05;
constexpr size_t kLongestReading = 1 << 20;

}  // namespace

GpuMonitor::GpuMonitor(boost::asio::io_context& io, std::vector<std::string> given,
                       const os::Environment& environment, Handlers handlers)
    : state_(std::move(given), os::lookup(environment, "CUDA_DEVICE_ORDER") == "PCI_BUS_ID"),
      handlers_(std::move(handlers)),
      timer_(io) {
  os::Pipe ends = os::open_socket_pair();
  socket_ = std::make_shared<os::LineSocket>(io, std::move(ends.reader), kLongestReading);
  UniqueFd input(::fcntl(ends.writer.get(), F_DUPFD_CLOEXEC, 0));
  auto launches =
      os::launch_into(std::move(ends.writer), os::own_executable(), {"dtrain", kReaderCommand}, environment);
  launches[0].input = std::move(input);
  keeper_.emplace(io, std::move(launches), [](const os::ChildEvent&) {});
  socket_->start({.on_line =
                      [this](std::string_view line) {
                        if (auto reading = decode_reading(line)) receive(*std::move(reading));
                      },
                  .on_close =
                      [this](int) {
                        socket_.reset();
                        if (on_checked_) finish_check();
                      }});
}

void GpuMonitor::check(std::function<void(std::string)> on_checked) {
  on_checked_ = std::move(on_checked);
  give_up_at_ = monotonic_seconds() + kReleaseSeconds;
  request();
}

void GpuMonitor::cancel_check() {
  on_checked_ = nullptr;
  timer_.cancel();
}

void GpuMonitor::request() {
  if (!socket_) return timer_.set(0, [this] { finish_check(); });
  ++requests_;
  timer_.set(kAnswerSeconds, [this] {
    log::warning("NVML has not answered for {}, so the GPUs are no longer watched. Check nvidia-smi.",
                 duration_text(kAnswerSeconds));
    socket_.reset();
    finish_check();
  });
  socket_->send("\n");
}

void GpuMonitor::receive(Reading reading) {
  for (GpuReading& gpu : reading.gpus) {
    for (GpuProcess& process : gpu.processes) identify(process);
  }
  const size_t faults = state_.faults().size();
  for (const std::string& warning : state_.update(reading, monotonic_seconds())) log::warning("{}", warning);
  if (state_.faults().size() != faults) handlers_.on_faults();
  if (on_checked_ && reading.requests == requests_) advance_check();
}

/// The launcher adopts whatever its workers orphan, so all of the job's processes descend from it.
void GpuMonitor::identify(GpuProcess& process) const {
  auto next = os::find_process(process.pid);
  if (!next || next->state == 'Z') return;
  process.description = os::describe(*next);
  for (; next && next->pid != ::getpid(); next = os::find_process(next->parent)) {
    if (!process.local_rank) process.local_rank = handlers_.local_rank_of(next->pid);
  }
  process.owner = next ? GpuProcess::Owner::kJob : GpuProcess::Owner::kOther;
}

void GpuMonitor::advance_check() {
  const std::vector<std::string> held = state_.unreleased();
  if (!held.empty() && state_.obstacle().empty() && monotonic_seconds() < give_up_at_) {
    if (named_.insert(held.front()).second) {
      log::info("{}; waiting up to {}", held.front(), duration_text(kReleaseSeconds));
    }
    return timer_.set(kRetrySeconds, [this] { request(); });
  }
  for (const std::string& text : held) log::warning("{}, which has ended; going on all the same", text);
  for (const report::GpuFigures& gpu : state_.figures()) {
    for (const std::string& other : gpu.others) {
      log::warning("{} of GPU {}, and is no part of this job", other, gpu.index);
    }
  }
  finish_check();
}

void GpuMonitor::finish_check() {
  timer_.cancel();
  std::exchange(on_checked_, nullptr)(state_.obstacle());
}

}  // namespace dtrain::health
