#include "shell_command.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/pipe.hpp"
#include "dtrain/launcher/os/signal_names.hpp"

namespace dtrain::agent {

ShellCommand::ShellCommand(boost::asio::io_context& io, const Options& options,
                           const os::Environment& environment, std::function<void(std::string)> on_result)
    : on_result_(std::move(on_result)), timer_(io) {
  os::Pipe pipe = os::open_pipe();
  output_.emplace(io, std::move(pipe.reader));
  output_->set_destinations({});
  auto launches =
      os::launch_into(std::move(pipe.writer), "/bin/sh", {"sh", "-c", options.command}, environment);
  os::Pipe input = os::open_pipe();
  ::fcntl(input.writer.get(), F_SETFL, O_NONBLOCK);
  std::ignore = ::write(input.writer.get(), options.input.data(), options.input.size());
  input.writer.reset();
  launches.front().input = std::move(input.reader);
  keeper_.emplace(io, std::move(launches), [this](const os::ChildEvent& event) {
    if (event.type == os::ChildEvent::Type::kStartFailed) {
      conclude("could not start: " + error_text(event.error));
    }
    if (event.type != os::ChildEvent::Type::kExited) return;
    if (WIFSIGNALED(event.status)) return conclude("died of " + os::signal_name(WTERMSIG(event.status)));
    conclude(event.status == 0 ? "" : fmt::format("exited with {}", WEXITSTATUS(event.status)));
  });
  timer_.set(options.timeout_seconds, [this, seconds = options.timeout_seconds] {
    conclude(fmt::format("did not end within {} s", seconds));
  });
}

void ShellCommand::conclude(const std::string& failure) {
  output_->drain();
  const std::string output(trim(output_->tail()));
  const std::string last_line = output.substr(output.rfind('\n') + 1, 200);
  const std::string result =
      failure.empty() || last_line.empty() ? failure : fmt::format("{}: {}", failure, last_line);
  timer_.set(0, [on_result = on_result_, result] { on_result(result); });
}

}  // namespace dtrain::agent
