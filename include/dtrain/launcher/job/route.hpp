#pragma once

#include <string>

#include "dtrain/launcher/os/endpoint.hpp"

namespace dtrain::job {

/// What workers need to reach the store and each other.
struct Route {
  os::Endpoint store;
  std::string own_host;   ///< The address at which other nodes reach this one.
  std::string interface;  ///< The one that leads to the other nodes; empty in a job of one node.
};

}  // namespace dtrain::job
