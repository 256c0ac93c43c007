#pragma once

// The events of --on-event, each as one line of JSON. docs/monitoring.md has their keys.

#include <string>
#include <vector>

#include "dtrain/launcher/rendezvous/messages.hpp"

namespace dtrain::agent {

class Events {
 public:
  /// `report` must outlive this object.
  Events(const report::Report& report, std::string name) : report_(report), name_(std::move(name)) {}

  /// Of an attempt with a root cause.
  std::string failure(const report::Attempt& attempt) const;
  std::string restart(const report::Attempt& attempt) const;
  std::string long_wait(const rendezvous::LongWait& wait) const;
  std::string stragglers(const std::vector<report::Straggler>& stragglers) const;
  std::string end() const;

 private:
  std::string line(const char* kind, std::string_view text, nlohmann::json event) const;

  const report::Report& report_;
  std::string name_;
};

/// The node that tells of an attempt's end, so that the job does once: the first that stayed, or else node 0.
int reporting_node(const report::Attempt& attempt, int nodes);

/// One JSON line about an attempt that has started or ended, for --event-log-handler console.
std::string event_line(const std::string& run, const report::Attempt& attempt);

}  // namespace dtrain::agent
