#pragma once

// The record of this user's launches that have ended, for jobs without etcd. A late node finds it
// through a shared home folder, or through the next launcher at the endpoint. Both calls block.

#include <string>

#include "dtrain/launcher/rendezvous/job_state.hpp"

namespace dtrain::job {

/// For rendezvous::read_endings.
std::string load_endings();
/// A failure leaves a late node to its join timeout.
void save_ending(const rendezvous::Ending& ending);

}  // namespace dtrain::job
