#include "dtrain/launcher/options/settings.hpp"

#include <csignal>

#include "dtrain/common/json.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/signal_names.hpp"

namespace dtrain::options {
namespace {

std::set<int> read_stop_signals(std::string_view names) {
  std::set<int> signals;
  for (const std::string_view name : split(names, ',')) {
    const int signal = os::signal_number(trim(name)).value_or(SIGKILL);
    if (signal == SIGKILL || signal == SIGSTOP || signal == SIGCHLD) {
      log::warning("--signals-to-handle: '{}' is not a signal that can stop the job, and is left out", name);
    } else {
      signals.insert(signal);
    }
  }
  return signals;
}

template <typename Number>
std::optional<Number> number_in(const os::Environment& environment, const char* name) {
  const auto text = os::lookup(environment, name);
  const auto number = text ? parse_number<Number>(*text) : std::nullopt;
  if (text && !number) {
    throw UsageError("{}={}: give a whole number from 0 to {}", name, *text,
                     std::numeric_limits<Number>::max());
  }
  return number;
}

void refuse_unsupported(const os::Environment& environment) {
  if (os::lookup(environment, "TORCHELASTIC_ENABLE_FILE_TIMER") == "1") {
    throw UsageError(
        "TORCHELASTIC_ENABLE_FILE_TIMER=1: dtrain has no timer server. Unset it, and use --hang-timeout.");
  }
  if (os::lookup(environment, "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT")) {
    log::warning("TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT has no effect in dtrain; use --hang-timeout");
  }
}

}  // namespace

std::string read_name(const CommandLine& line) {
  constexpr size_t kLongestName = 200;
  std::string name = line.text("name");
  const bool is_utf8 = parse_json(dump_json(nlohmann::json(name))) == name;
  if (line.has("name") && (name.empty() || name.size() > kLongestName || name.starts_with('-') || !is_utf8)) {
    throw line.error("name",
                     fmt::format("give 1 to {} bytes of UTF-8, with no dash at the start", kLongestName));
  }
  return name;
}

Settings read_settings(const CommandLine& line, os::Environment environment) {
  refuse_unsupported(environment);
  line.seconds("monitor-interval", 0);
  line.seconds("exit-barrier-timeout", 0);
  Settings settings{.program = read_program(line, environment),
                    .slots = read_slots(line, environment),
                    .virtual_local_rank = line.has("virtual-local-rank"),
                    .plain_process = line.has("plain-process"),
                    .deepspeed_variables = line.has("deepspeed-variables"),
                    .role = line.text("role", "default"),
                    .job = read_job(line, environment),
                    .output = read_output(line, environment),
                    .name = read_name(line),
                    .detached = line.has("detach"),
                    .on_event = line.text("on-event"),
                    .stop_signal_names = line.text("signals-to-handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT"),
                    .shutdown_timeout = line.seconds(
                        "shutdown-timeout",
                        number_in<uint32_t>(environment, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT").value_or(30)),
                    .health_check = line.text("health-check"),
                    .probe = !line.has("no-probe"),
                    .warm_spares = !line.has("no-warm-spares"),
                    .health_port = number_in<uint16_t>(environment, "TORCHELASTIC_HEALTH_CHECK_PORT")};
  if (const auto& shown = settings.output.shown_ranks;
      !shown.empty() && *shown.begin() >= settings.workers()) {
    log::warning("--local-ranks-filter {} hides every worker of this node", line.text("local-ranks-filter"));
  }
  settings.stop_signals = read_stop_signals(settings.stop_signal_names);
  if (line.has("metrics-port")) settings.metrics_port = line.integer("metrics-port", 0, 1, 65535);
  const rendezvous::Rules& rules = settings.job.rules;
  if (!settings.probe && settings.program.kind != Program::Kind::kEngine &&
      (rules.hang_timeout > 0 || rules.stall_timeout > 0)) {
    throw line.error(rules.hang_timeout > 0 ? "hang-timeout" : "stall-timeout",
                     "it is the probe that notices a hang. Drop --no-probe.");
  }
  environment.erase("DTRAIN_TOKEN");  // Workers have no use for it, and some print their environment.
  settings.environment = std::move(environment);
  return settings;
}

}  // namespace dtrain::options
