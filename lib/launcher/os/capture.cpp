#include "dtrain/launcher/os/capture.hpp"

#include <array>

#include "dtrain/common/error.hpp"
#include "dtrain/launcher/os/keeper.hpp"
#include "dtrain/launcher/os/pipe.hpp"

namespace dtrain::os {

Captured capture(std::vector<std::string> arguments, const Environment& environment, double timeout_seconds) {
  const std::string name = arguments.front();
  const auto program = find_program(name, environment);
  if (!program) return {.output = fmt::format("{} is not on PATH", name)};

  Pipe pipe = open_pipe();
  auto launches = launch_into(std::move(pipe.writer), *program, std::move(arguments), environment);
  Captured result;
  boost::asio::io_context io(1);
  WatchedFd source(io, std::move(pipe.reader));
  const std::function<void()> read = [&] {
    std::array<char, 16384> block;
    ssize_t count = 0;
    while ((count = ::read(source.get(), block.data(), block.size())) > 0) {
      result.output.append(block.data(), count);
    }
    if (count < 0) source.when_readable(read);
  };
  Keeper keeper(io, std::move(launches), [&](const ChildEvent& event) {
    if (event.type == ChildEvent::Type::kStartFailed) {
      result.output = fmt::format("cannot run {}: {}", name, error_text(event.error));
    }
    if (event.type == ChildEvent::Type::kExited) result.succeeded = event.status == 0;
    if (event.type != ChildEvent::Type::kStarted) io.stop();
  });
  Timer deadline(io);
  deadline.set(timeout_seconds, [&] { io.stop(); });
  read();
  io.run();
  read();
  if (!deadline.pending()) result.output += fmt::format("{} did not end within {} s", name, timeout_seconds);
  return result;
}

}  // namespace dtrain::os
