#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace stand_in {

/// Runs kernels in order, and as late as it can: only when something asks whether they have run. So what no
/// event orders after them sees stale memory. A stream is never destroyed.
class Stream {
 public:
  using Kernel = std::function<void()>;

  Stream() {
    std::thread([this] { run(); }).detach();
  }

  /// Blocks while the queue is full.
  void launch(Kernel kernel) {
    std::unique_lock lock(mutex_);
    if (launched_ - finished_ >= kQueueLength) wait(lock, launched_ - kQueueLength / 2);
    queue_.push_back(std::move(kernel));
    ++launched_;
  }

  /// Calls `launcher` now or, during a capture, at each replay.
  void submit(const Kernel& launcher) const {
    recording != nullptr ? recording->push_back(launcher) : launcher();
  }

  /// The place after all that has been launched.
  int64_t end() {
    const std::scoped_lock lock(mutex_);
    return launched_;
  }

  bool has_reached(int64_t place) {
    const std::scoped_lock lock(mutex_);
    ask_for(place);
    return finished_ >= place;
  }

  void wait_for(int64_t place) {
    std::unique_lock lock(mutex_);
    wait(lock, place);
  }

  void follow(Stream& other, int64_t place) {
    if (&other != this) launch([&other, place] { other.wait_for(place); });
  }

  std::vector<Kernel>* recording = nullptr;

 private:
  static constexpr int64_t kQueueLength = 64;

  void ask_for(int64_t place) {
    if (place > std::exchange(wanted_, std::max(wanted_, place))) changed_.notify_all();
  }

  void wait(std::unique_lock<std::mutex>& lock, int64_t place) {
    ask_for(place);
    changed_.wait(lock, [&] { return finished_ >= place; });
  }

  /// A kernel that throws ends the process, as an assertion on a GPU does.
  [[noreturn]] void run() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return finished_ < wanted_; });
      Kernel kernel = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      std::exchange(kernel, {})();
      lock.lock();
      ++finished_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Kernel> queue_;
  int64_t launched_ = 0;
  int64_t wanted_ = 0;
  int64_t finished_ = 0;
};

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

Stream& current_stream();
/// Blocks the host until the current stream is idle.
void synchronize();

/// Keeps a device tensor's memory for a kernel that has yet to run, even if its storage is emptied.
std::shared_ptr<void> share_memory(const at::Tensor& tensor);

/// A CPU tensor on the memory of one on the device, for kernels.
at::Tensor on_host(const at::Tensor& tensor);

void register_kernels();
c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            c10::Device device);

}  // namespace stand_in
