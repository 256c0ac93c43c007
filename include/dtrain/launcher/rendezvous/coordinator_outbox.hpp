#pragma once

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "dtrain/launcher/rendezvous/messages.hpp"

namespace dtrain::rendezvous {

inline constexpr double kNever = std::numeric_limits<double>::infinity();
/// A launcher that dies takes its workers along, and word of what that did to others may come first.
inline constexpr double kSameMomentSeconds = 0.1;

struct Delivery {
  std::vector<NodeId> to;
  Down message;
};

/// A state machine's only view of time: what it was last told, and when it wants to be asked again.
struct Clock {
  double now = 0;
  double wake = kNever;

  /// Whether `time` has come. If not, asks to be woken when it has.
  bool reached(double time) {
    if (now < time) wake = std::min(wake, time);
    return now >= time;
  }
};

/// The coordinator's clock, and what it wants sent.
struct CoordinatorOutbox : Clock {
  std::vector<Delivery> deliveries;

  void send(std::vector<NodeId> to, Down message) {
    deliveries.push_back({std::move(to), std::move(message)});
  }
};

}  // namespace dtrain::rendezvous
