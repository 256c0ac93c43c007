#pragma once

#include <map>
#include <string>

namespace dtrain::rendezvous {

/// How often each thing happened, to show that the schedules reach the hard cases.
using Tally = std::map<std::string, int>;

/// Runs one random schedule of faults on a job of real Participants, and holds the rules of docs/protocol.md
/// at every step. Returns the first that was broken, or nothing. `traces` prints all that happens.
std::string simulate(unsigned seed, Tally& tally, bool traces = false);

}  // namespace dtrain::rendezvous
