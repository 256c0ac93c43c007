#pragma once

#include <algorithm>
#include <string>

namespace dtrain::rendezvous {

inline constexpr int kMaxNodes = 65536;
inline constexpr int kMaxWorkersPerNode = 4096;

/// How long a node gives each of its links in a LinkTest.
inline constexpr double kLinkSeconds = 2.5;

/// How often a rank tells of its steps. The coordinator's load is the same for all large jobs.
inline double timing_interval(int world_size) {
  constexpr double kRankTimingsPerSecond = 2048;
  return std::max(1.0, world_size / kRankTimingsPerSecond);
}

/// What all nodes of a job go by. The first node to join sets them. Times are in seconds.
struct Rules {
  std::string job_id;
  int min_nodes = 1;
  int max_nodes = 1;
  bool fixed_ranks = false;  ///< The static form: each node names its rank, and there are no spares.
  int max_restarts = 0;
  double join_timeout = 600;
  double replacement_timeout = 600;  ///< How long a job that has started waits for a node that has gone.
  double last_call = 30;             ///< How long the first attempt waits for more nodes once it has enough.
  double silence = 4;                ///< A node unheard for this long is silent.
  double hang_warning = 60;
  double hang_timeout = 0;   ///< 0 leaves a hang to the collective's own timeout.
  double stall_timeout = 0;  ///< 0 never ends a stall.
  double max_backoff = 30;

  static constexpr int kBeatsToSilence = 8;
  double beat_seconds() const { return std::max(silence / kBeatsToSilence, 0.02); }
  /// A node holds a lease for this long from the sending of each heartbeat that its coordinator echoes. It is
  /// shorter than the silence limit, so a node that holds one knows that it has not been evicted for silence.
  double lease_seconds() const { return beat_seconds() * (kBeatsToSilence - 1); }
};

}  // namespace dtrain::rendezvous
