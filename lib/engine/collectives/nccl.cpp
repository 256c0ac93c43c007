// Collectives that run on the GPU, behind the host's back.
//
// One whose peer has died never ends, and neither does any work after it, until the communicator is aborted.
// Meanwhile the training thread can be stuck in a full launch queue, so a thread of its own watches and
// aborts. An aborted collective ends with garbage, on other ranks too: see Transport::intact.

#include <condition_variable>
#include <deque>

#include <ATen/ops/ones.h>

#include "c10d_backend.hpp"
#include "dtrain/engine/device/gpu_runtime.hpp"

namespace dtrain::engine {
namespace {

using BackendWork = c10::intrusive_ptr<c10d::Work>;

/// Call while handling what the backend threw. NCCL's errors break the group. LibTorch's others, such as
/// CUDA's, are this rank's own. From PyTorch 2.16, NCCL's have a type that is not exported.
[[noreturn]] void rethrow_from_backend() try { throw; } catch (const c10::DistError& error) {
  throw broken_by("a collective failed", error.what_without_backtrace());
} catch (const c10::Error&) {
  throw;
} catch (const std::exception& error) {
  throw broken_by("a collective failed", error.what());
}

/// Watches a communicator's collectives, and ends the communicator. Both can take minutes, so its thread may
/// outlive the transport.
class Monitor {
 public:
  Monitor(c10::intrusive_ptr<c10d::Backend> backend, const TransportSetup& setup)
      : backend_(std::move(backend)), timeout_(setup.timeout), watch_(&setup.watch) {}

  void run() {
    std::unique_lock lock(mutex_);
    try {
      while (!changed_.wait_for(lock, kCheckInterval, [&] { return watch_ == nullptr; })) poll(lock);
    } catch (...) {
      if (!lock) lock.lock();
      failure_ = std::current_exception();
    }
    const bool must_abort = !closed_;
    lock.unlock();
    if (must_abort) abort();
    lock.lock();
    changed_.wait(lock, [&] { return watch_ == nullptr; });
    backend_.reset();
  }

  /// Keeps it, and so its tensors, until it has ended.
  void add(channel::Collective collective, BackendWork work) {
    const std::scoped_lock lock(mutex_);
    unfinished_.emplace_back(std::move(collective), std::move(work));
  }

  /// Throws the reason for an abort, from before the abort begins.
  void check() const {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

  /// After this it never touches the watch. It aborts, unless the communicator was `closed`.
  void release(bool closed) {
    const std::scoped_lock lock(mutex_);
    watch_ = nullptr;
    closed_ = closed;
    changed_.notify_all();
  }

  const c10::intrusive_ptr<c10d::Backend>& backend() const { return backend_; }
  const Tensor& intact() const { return intact_; }

 private:
  void poll(std::unique_lock<std::mutex>& lock) {
    watch_->check();
    while (!unfinished_.empty()) {
      const auto [collective, work] = unfinished_.front();
      if (!is_shown_) watch_->begin(collective);
      is_shown_ = true;
      lock.unlock();  // CUDA can keep a caller waiting.
      const bool ended = has_ended(*work);
      lock.lock();
      if (watch_ == nullptr) return;
      if (!ended && watch_->waited() > timeout_) {
        throw GroupBroken(channel::Failure::kTimedOut, std::nullopt, "{} #{} timed out after {} ms",
                          collective.name, collective.sequence, timeout_.count());
      }
      if (!ended) return;
      watch_->end();
      is_shown_ = false;
      unfinished_.pop_front();
    }
  }

  static bool has_ended(c10d::Work& work) try {
    const bool ended = work.isCompleted();
    if (const std::exception_ptr error = work.exception()) std::rethrow_exception(error);
    return ended;
  } catch (...) {
    rethrow_from_backend();
  }

  void abort() try {
    *intact_.mutable_data_ptr<int64_t>() = 0;
    backend_->abort();
  } catch (const std::exception&) {
    return;  // If the GPU stays blocked, the worker misses its grace and is replaced.
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::chrono::milliseconds timeout_;
  Tensor intact_ = at::ones({1}, at::TensorOptions(at::kLong).pinned_memory(true));

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Watch* watch_;
  std::deque<std::pair<channel::Collective, BackendWork>> unfinished_;
  bool is_shown_ = false;  ///< The watch has the first of those.
  bool closed_ = false;
  std::exception_ptr failure_;
};

class Nccl : public Transport {
 public:
  Nccl(c10::intrusive_ptr<c10d::Backend> backend, const TransportSetup& setup, at::Device device)
      : monitor_(std::make_shared<Monitor>(std::move(backend), setup)), watch_(setup.watch), device_(device) {
    std::thread([monitor = monitor_, device] {
      use_device(device);
      monitor->run();
    }).detach();
  }

  ~Nccl() override { monitor_->release(closed_); }

  std::string name() const override { return "NCCL"; }
  bool blocks_host() const override { return false; }

  void start(const Operation& operation) override try {
    check();
    const BackendWork work = start_on(*monitor_->backend(), operation);
    monitor_->add(operation.describe(), work);
    unawaited_[operation.sequence] = work;
  } catch (...) {
    check();
    rethrow_from_backend();
  }

  void wait(int64_t sequence) override {
    check();
    unawaited_.extract(sequence).mapped()->synchronize();
  }

  void check() override { monitor_->check(); }

  std::optional<Tensor> intact() override { return monitor_->intact().to(device_, /*non_blocking=*/true); }

  void close() override {
    interruptibly(watch_, [backend = monitor_->backend()] { backend->shutdown(); });
    closed_ = true;
  }

 private:
  std::shared_ptr<Monitor> monitor_;
  const Watch& watch_;
  at::Device device_;
  std::map<int64_t, BackendWork> unawaited_;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Transport> connect_nccl(const TransportSetup& setup, at::Device device) {
  auto backend =
      interruptibly(setup.watch, [store = setup.store, rank = setup.index, size = setup.size(), device] {
        return gpu_runtime()->connect(store, rank, size, device);
      });
  return std::make_unique<Nccl>(std::move(backend), setup, device);
}

}  // namespace dtrain::engine
