// usage: simulate [SCHEDULES [FIRST_SEED]]     A single schedule is traced.

#include <fmt/format.h>

#include "simulation.hpp"

int main(int argc, char** argv) {
  const unsigned count = argc > 1 ? std::stoul(argv[1]) : 100000;
  const unsigned first = argc > 2 ? std::stoul(argv[2]) : 0;
  dtrain::rendezvous::Tally tally;
  int broken = 0;
  for (unsigned seed = first; seed < first + count; ++seed) {
    const std::string rule = dtrain::rendezvous::simulate(seed, tally, /*traces=*/count == 1);
    if (rule.empty()) continue;
    ++broken;
    fmt::print("seed {}: {}\n", seed, rule);
  }
  for (const auto& [what, times] : tally) fmt::print("{:>9} {}\n", times, what);
  fmt::print("{} of {} schedules broke a rule\n", broken, count);
  return broken == 0 ? 0 : 1;
}
