#pragma once

#include <functional>
#include <optional>
#include <string>

#include "dtrain/launcher/os/keeper.hpp"
#include "dtrain/launcher/output/stream.hpp"

namespace dtrain::agent {

/// One run of a shell command of the user's. Destroying it kills the command, and all that it started.
class ShellCommand {
 public:
  struct Options {
    std::string command;
    std::string input;  ///< No more than a pipe holds.
    double timeout_seconds = 0;
  };

  /// `on_result` gets how it failed, as in "exited with 1: GPU 3 has fallen off the bus", or nothing if it
  /// passed. It may destroy this object. Throws Error.
  ShellCommand(boost::asio::io_context& io, const Options& options, const os::Environment& environment,
               std::function<void(std::string)> on_result);

  /// Lets what the command has left running go on.
  void release() { keeper_->release(); }

 private:
  void conclude(const std::string& failure);

  std::function<void(std::string)> on_result_;
  std::optional<output::Stream> output_;
  std::optional<os::Keeper> keeper_;
  os::Timer timer_;
};

}  // namespace dtrain::agent
