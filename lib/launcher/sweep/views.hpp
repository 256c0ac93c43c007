#pragma once

#include "plan.hpp"

namespace dtrain::sweep {

/// "3 finished, 7 stopped, 2 running, 20 waiting"
std::string tally(const TrialScheduler& scheduler);
/// One line on a trial that has ended.
std::string news_of(const Plan& plan, const TrialScheduler& scheduler, size_t index);

/// For a terminal of that size: the best trials, and the running ones.
std::vector<std::string> live_table(const Plan& plan, const TrialScheduler& scheduler, size_t rows,
                                    size_t columns);

/// The ranking, the failures, and the command that repeats the best trial.
std::string result_text(const Plan& plan, const TrialScheduler& scheduler);
std::string result_json(const Plan& plan, const TrialScheduler& scheduler);
std::string result_page(const Plan& plan, const TrialScheduler& scheduler);

inline std::filesystem::path page_file(const Plan& plan) { return plan.folder() / "sweep.html"; }

}  // namespace dtrain::sweep
