#include "dtrain/launcher/agent/health_check.hpp"

#include <sys/wait.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/pipe.hpp"
#include "dtrain/launcher/os/signal_names.hpp"

namespace dtrain::agent {
namespace {

constexpr double kTimeoutSeconds = 300;

}  // namespace

HealthCheck::HealthCheck(boost::asio::io_context& io, const std::string& command,
                         const os::Environment& environment, std::function<void(std::string)> on_result)
    : on_result_(std::move(on_result)), timer_(io) {
  os::Pipe pipe = os::open_pipe();
  output_.emplace(io, std::move(pipe.reader));
  output_->set_route({});
  auto launches = os::launch_into(std::move(pipe.writer), "/bin/sh", {"sh", "-c", command}, environment);
  keeper_.emplace(io, std::move(launches), [this](const os::ChildEvent& event) {
    if (event.type == os::ChildEvent::Type::kStartFailed) {
      conclude("could not start: " + error_text(event.error));
    }
    if (event.type != os::ChildEvent::Type::kExited) return;
    if (WIFSIGNALED(event.status)) return conclude("died of " + os::signal_name(WTERMSIG(event.status)));
    conclude(event.status == 0 ? "" : fmt::format("exited with {}", WEXITSTATUS(event.status)));
  });
  timer_.set(kTimeoutSeconds, [this] { conclude(fmt::format("did not end within {} s", kTimeoutSeconds)); });
}

void HealthCheck::conclude(const std::string& failure) {
  output_->drain();
  const std::string output(trim(output_->tail()));
  const std::string last_line = output.substr(output.rfind('\n') + 1, 200);
  const std::string result =
      failure.empty() || last_line.empty() ? failure : fmt::format("{}: {}", failure, last_line);
  timer_.set(0, [on_result = on_result_, result] { on_result(result); });
}

}  // namespace dtrain::agent
