#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/launcher/os/endpoint.hpp"
#include "dtrain/launcher/rendezvous/coordinator_link.hpp"

namespace dtrain::job {

using rendezvous::Backend;

/// How this node finds its job.
struct Settings {
  rendezvous::Rules rules;
  Backend backend = Backend::kStatic;
  std::vector<os::Endpoint> endpoints{{"127.0.0.1", 0}};  ///< Only etcd has several. Port 0 picks a free one.
  std::optional<int> node_rank;
  std::optional<bool> is_host;
  std::string local_address;  ///< What this node advertises, if the user said.
  std::string token;
  std::string etcd_prefix;
  double etcd_lease_seconds = 5;
  /// The endpoint's name may not resolve yet, or may resolve to a service address that is not this host's.
  bool behind_service = false;
  bool in_step = false;     ///< The launcher is a task of a Slurm step.
  bool once = false;        ///< As rendezvous::CoordinatorLink::Setup has it.
  bool open_store = false;  ///< A job of one node serves the host's other users too.
};

}  // namespace dtrain::job
