#pragma once

#include <string>

namespace dtrain::engine {

/// This worker's place in the job, as the launcher gives it.
struct Placement {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int node = 0;
  std::string store_host;
  int store_port = 0;
  bool hosts_store = false;  ///< No launcher holds the store, so rank 0 does.
  int attempt = 0;
  int round = 0;       ///< Counts the jobs that the same processes have run before.
  std::string launch;  ///< Tells this launch from others; empty if the launcher does not.

  /// A job of one when RANK is not set. Throws UsageError.
  static Placement from_environment();
};

}  // namespace dtrain::engine
