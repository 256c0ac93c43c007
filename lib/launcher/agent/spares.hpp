#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "dtrain/launcher/os/resources.hpp"
#include "import_trace.hpp"
#include "worker.hpp"

namespace dtrain::agent {

/// Keeps workers loaded and waiting, so that a restart skips most of a start's cost.
///
/// For Python there is one for each slot, which repeats the imports that the slot's last cold start recorded.
/// The engine's survivors stay, so it needs only one.
///
/// They never cost the job its memory. They go as it fills, and failing that are the OOM killer's first
/// choice. Once memory has been short, none is loaded again.
class Spares {
 public:
  Spares(boost::asio::io_context& io, const options::Settings& settings, LogLayout& layout);

  /// An attempt has started. `next` are the environments that a restart would have, by local rank; none if no
  /// attempt can follow. `warm` if it used Python spares.
  void on_attempt(std::vector<os::Environment> next, bool warm);
  void on_message(const Worker& worker, int local_rank, pid_t sender, const channel::Up& message);
  /// No attempt is running, and loading spares now would only compete with the next.
  void pause() { timer_.cancel(); }

  /// Fills those of the empty slots that it can. Returns whether it used Python spares.
  bool fill(Workers& slots);
  /// Gives up the spares, to be stopped.
  Workers take_all();
  /// How many the OOM killer has taken during this attempt, which says nothing of the workers.
  uint64_t oom_victims() const { return oom_victims_; }

 private:
  void limit(ImportTrace& import_trace, const channel::SpareLimit& limit);
  double recorded_seconds() const;
  void schedule_load();
  void load_after(double seconds);
  void load();
  bool has_wrapper() const;
  std::string obstacle() const;
  uint64_t size_bytes() const;
  uint64_t reserve_bytes() const;
  void on_spare_change(const Worker& spare);
  void watch_memory();
  void release_memory(const std::string& why);
  void say_once(const std::string& text);

  boost::asio::io_context& io_;
  const options::Settings& settings_;
  LogLayout& layout_;
  bool for_engine_;
  bool enabled_;
  std::vector<os::Environment> environments_;
  std::vector<ImportTrace> import_traces_;
  bool takes_steps_ = false;   ///< A worker has been seen to.
  double loaded_seconds_ = 0;  ///< What recorded_seconds() was when the waiting spares were started.
  Workers waiting_;
  std::string last_said_;
  os::Timer timer_;

  std::optional<os::Resources> resources_;
  uint64_t oom_kills_at_start_ = 0;
  uint64_t oom_victims_ = 0;
  std::set<const Worker*> ended_;
  pid_t engine_worker_ = 0;
  os::Timer memory_timer_;
};

}  // namespace dtrain::agent
