#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "dtrain/launcher/os/listener.hpp"

namespace dtrain::agent {

/// Answers HTTP on a port of all the host's addresses: /metrics with `metrics()`, and any other path with
/// "ok", which shows a liveness probe that the launcher's loop is turning.
class MetricsServer {
 public:
  /// Throws UsageError if the port is taken.
  MetricsServer(boost::asio::io_context& io, uint16_t port, std::function<std::string()> metrics);

 private:
  std::optional<os::Listener> listener_;
};

}  // namespace dtrain::agent
