#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>

#include "dtrain/launcher/options/flags.hpp"

namespace dtrain::cli {

std::vector<std::string> command_names();

/// These return the exit code. They read their own words, since torchrun's rules for them are not CLI11's.
int launch(std::span<const std::string> words);
int run_sweep(std::span<const std::string> words);
std::string help_for(const char* summary, const char* usage, std::span<const options::Flag> flags);

/// Forks. The child gets nothing, and is to run the job. The parent gets its exit code, once the job has
/// started or the child has ended.
std::optional<int> detach();

/// Each adds a subcommand that runs when it is parsed, and throws Error if it fails.
void add_inspect(CLI::App& app);
void add_status(CLI::App& app);
void add_top(CLI::App& app);
void add_profile(CLI::App& app);
void add_runs(CLI::App& app);
void add_logs(CLI::App& app);
void add_wait(CLI::App& app);
void add_stop(CLI::App& app);
void add_check(CLI::App& app);
void add_eval(CLI::App& app);
void add_predict(CLI::App& app);
void add_import(CLI::App& app);
void add_store(CLI::App& app);
void add_doctor(CLI::App& app);

}  // namespace dtrain::cli
