#include "dtrain/launcher/os/background.hpp"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "dtrain/launcher/os/timer.hpp"

namespace dtrain::os {
namespace {

constexpr size_t kBacklogBytes = 1 << 20;
constexpr size_t kTaskOverheadBytes = 128;

}  // namespace

struct Background::Queue {
  struct Task {
    std::function<void()> work;
    size_t bytes = 0;
    bool on_loop = false;
  };

  explicit Queue(boost::asio::io_context& loop) : io(loop) {}

  void add(Task task) {
    bytes += task.bytes;
    {
      const std::scoped_lock lock(mutex);
      tasks.push_back(std::move(task));
    }
    changed.notify_one();
  }

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return closed || !tasks.empty(); });
      if (closed) return;
      Task task = std::move(tasks.front());
      tasks.pop_front();
      if (task.on_loop) {
        post(io, std::move(task.work));  // Under the lock, so the loop still exists.
        continue;
      }
      busy = true;
      lock.unlock();
      std::exchange(task.work, nullptr)();
      bytes -= task.bytes;
      lock.lock();
      busy = false;
    }
  }

  boost::asio::io_context& io;
  Lifetime lifetime;
  std::atomic<size_t> bytes = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;
  bool busy = false;
  bool closed = false;
};

Background::Background(boost::asio::io_context& io) : queue_(std::make_shared<Queue>(io)) {}

Background::~Background() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->lifetime.renew();
  queue_->tasks.clear();
  const bool busy = queue_->busy;
  lock.unlock();
  queue_->changed.notify_one();
  if (busy) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void Background::run(std::function<void()> work, size_t bytes) {
  queue_->add({.work = std::move(work), .bytes = bytes + kTaskOverheadBytes});
  if (!thread_.joinable()) thread_ = std::thread([queue = queue_] { queue->serve(); });
}

void Background::then(std::function<void()> callback) {
  auto guarded = queue_->lifetime.guard(std::move(callback));
  if (thread_.joinable()) {
    queue_->add({.work = std::move(guarded), .on_loop = true});
  } else {
    post(queue_->io, std::move(guarded));
  }
}

bool Background::backed_up() const { return queue_->bytes > kBacklogBytes; }

}  // namespace dtrain::os
