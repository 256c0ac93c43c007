#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>

namespace dtrain::store {

/// Keeps the loop awake for a moment after a request. Requests come in bursts, and waking a sleeping
/// core costs more than serving one. Where the next request keeps failing to come, it tries ever less often.
class BusyPoll : public std::enable_shared_from_this<BusyPoll> {
 public:
  explicit BusyPoll(boost::asio::io_context& io) : io_(io) {}

  void on_request() {
    if (awake_) {
      pause_ = 0;
    } else if (requests_to_skip_ > 0) {
      --requests_to_skip_;
      return;
    }
    until_ = Clock::now() + kMoment;
    if (!std::exchange(awake_, true)) watch();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kMoment = std::chrono::microseconds(100);
  static constexpr int kLongestPause = 255;

  // Asio does not sleep while a handler is queued, and looks at its sockets between handlers.
  void watch() {
    awake_ = Clock::now() < until_;
    if (awake_) {
      boost::asio::post(io_, [self = shared_from_this()] { self->watch(); });
    } else {
      requests_to_skip_ = pause_;
      pause_ = std::min(2 * pause_ + 1, kLongestPause);
    }
  }

  boost::asio::io_context& io_;
  Clock::time_point until_;
  bool awake_ = false;
  int pause_ = 0;
  int requests_to_skip_ = 0;
};

}  // namespace dtrain::store
