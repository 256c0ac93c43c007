#pragma once

#include <vector>

#include "commit_cache.hpp"
#include "dtrain/launcher/state/server.hpp"

namespace dtrain::state {

/// Serves the workers of one attempt until one of them goes, or until it must wait once `cancel` is readable.
///
/// First the launchers agree on the commit to restore. Then they work in rounds, in step with each other:
///  1. Each tells its workers the step that is due, and collects their parts.
///  2. They gather the results. Unless every rank made sound parts of one step, the round is dropped.
///  3. Each copies the own parts of the node before it, and they gather again.
///  4. Only now is the commit before let go, so the loss of any one node at any moment leaves one whole.
void run_session(CommitCache& cache, const Membership& membership, std::vector<UniqueFd> workers, int cancel);

}  // namespace dtrain::state
