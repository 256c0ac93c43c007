#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>

#include "dtrain/common/channel.hpp"
#include "dtrain/common/error.hpp"

namespace dtrain::engine {

/// This rank cannot go on because of another.
class PeerError : public Error {
 public:
  template <typename... Args>
  PeerError(channel::Failure failure, std::optional<int> peer, fmt::format_string<Args...> format,
            Args&&... args)
      : Error(format, std::forward<Args>(args)...), failure_(failure), peer_(peer) {}

  channel::Exception report() const { return {.message = what(), .failure = failure_, .peer = peer_}; }

 private:
  channel::Failure failure_;
  std::optional<int> peer_;
};

/// The other rank has gone, or has not answered in time. This one's state is sound, and can join a new group.
class GroupBroken : public PeerError {
 public:
  using PeerError::PeerError;
};

/// Lets the rest of the worker see a wait for other ranks, from any thread, and break it off.
class Watch {
 public:
  using Clock = std::chrono::steady_clock;

  /// `interrupt` is called every few milliseconds of a wait, which it ends by throwing.
  explicit Watch(std::function<void()> interrupt = [] {}) : interrupt_(std::move(interrupt)) {}

  void check() const { interrupt_(); }

  /// The rank has begun to wait: for a collective, or with none for the group to form.
  void begin(std::optional<channel::Collective> collective) {
    const std::scoped_lock lock(mutex_);
    collective_ = std::move(collective);
    since_ = Clock::now();
  }

  void end() {
    const std::scoped_lock lock(mutex_);
    if (collective_) collective_->pending = false;
    if (since_) waited_before_ += Clock::now() - *since_;
    since_.reset();
  }

  channel::WorkerSample sample() const {
    const std::scoped_lock lock(mutex_);
    channel::WorkerSample sample{.waiting = since_.has_value()};
    if (collective_) {
      sample.collectives.push_back(*collective_);
      if (since_) {
        sample.collectives[0].seconds = std::chrono::duration<double>(Clock::now() - *since_).count();
      }
    }
    return sample;
  }

  std::chrono::duration<double> waited() const {
    const std::scoped_lock lock(mutex_);
    return since_ ? Clock::now() - *since_ : Clock::duration::zero();
  }

  /// In all waits that have ended.
  std::chrono::duration<double> waited_before() const {
    const std::scoped_lock lock(mutex_);
    return waited_before_;
  }

 private:
  std::function<void()> interrupt_;
  mutable std::mutex mutex_;
  std::optional<channel::Collective> collective_;
  std::optional<Clock::time_point> since_;
  Clock::duration waited_before_{};
};

}  // namespace dtrain::engine
