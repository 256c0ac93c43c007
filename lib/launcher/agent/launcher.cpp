#include "dtrain/launcher/agent/launcher.hpp"

#include <fcntl.h>

#include <csignal>
#include <list>

#include "agent.hpp"
#include "dtrain/launcher/options/attachment.hpp"
#include "dtrain/launcher/os/job_signals.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/signal_names.hpp"
#include "dtrain/launcher/os/terminal.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "event_hook.hpp"
#include "events.hpp"
#include "metrics.hpp"
#include "metrics_server.hpp"
#include "termination_log.hpp"

namespace dtrain::agent {
namespace {

namespace attachment = options::attachment;

/// How long the last files have to reach a disk. The console, like any program's, has as long as it takes.
constexpr double kLastWritesSeconds = 60;

/// The agent and its surroundings: signals, the console, the run's record and the ports that watch it.
class Launcher {
 public:
  Launcher(const options::Settings& settings, const runs::Origin& origin, bool attached)
      : settings_(settings),
        tells_of_start_(attached || settings.detached),
        signals_(io_, settings.stop_signals,
                 {.on_stop = [this](int signal) { stop({signal, /*preempted=*/signal == SIGTERM}); },
                  .on_pass = [this](int signal) { agent_->worker_group().pass_signal(signal); },
                  .on_resize = [this] { agent_->worker_group().match_window_size(); }}),
        console_(io_),
        deadline_(io_) {
    for (const auto& port : std::set{settings.health_port, settings.metrics_port}) {
      if (port) {
        metrics_servers_.emplace_back(io_, *port, [this] { return metrics(); });
      }
    }
    recorder_.emplace(
        io_, runs::RunRecorder::Options{settings.program.name, settings.job.rules.job_id,
                                        settings.output.log_dir, settings.output.report_copy, origin});
    events_.emplace(recorder_->report(), settings.name);
    if (!settings.on_event.empty()) hook_.emplace(io_, settings.on_event, settings.environment);
    if (attached) take_orders();
    agent_.emplace(io_, settings, console_, *recorder_, !attached || settings.job.node_rank == 0,
                   Agent::Handlers{
                       .on_attempt = [this](const report::Attempt& attempt) { on_attempt(attempt); },
                       .on_long_wait = [this](const auto& wait) { tell_as(0, events_->long_wait(wait)); },
                       .on_stragglers = [this](const auto& fresh) { tell_as(0, events_->stragglers(fresh)); },
                       .on_scores = [this](int attempt, const auto& scores) { pass_up({attempt, scores}); },
                       .on_standing_by = [this] { tell_of_start(); },
                       .on_finished = [this](const rendezvous::Verdict& verdict) { finish(verdict); }});
    if (!recorder_->run()) return;
    control_.emplace(
        io_, *recorder_->run(),
        runs::ControlServer::Handlers{
            [this](const auto& request, auto reply) { agent_->status(request, std::move(reply)); },
            [this](bool whole_job) { stop({SIGTERM, /*preempted=*/false, whole_job}); }});
  }

  int run() {
    io_.run();
    return exit_code_.value();
  }

 private:
  std::string metrics() {
    const auto& gpus = agent_->worker_group().gpus();
    return metrics_text(recorder_->report()) + metrics_text(agent_->own_evidence(), agent_->tracker()) +
           (gpus ? metrics_text(gpus->state().figures()) : "");
  }

  void stop(const rendezvous::Leave& leave) {
    if (exit_code_) return io_.stop();  // Only a stalled console or disk is left to wait for.
    if (!orders_) {
      log::info("{}: {}",
                leave.signal == SIGTERM && !leave.preempted ? "told to stop"
                                                            : "got " + os::signal_name(leave.signal),
                stopping_ ? "killing the workers" : "stopping the workers; a second time kills them");
    }
    stopping_ = true;
    agent_->leave(leave);
  }

  void take_orders() {
    orders_ =
        std::make_shared<os::LineSocket>(io_, UniqueFd(::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)), 1024);
    ::dup2(UniqueFd(::open("/dev/null", O_RDONLY)).get(), STDIN_FILENO);
    const auto on_lost = [this](auto...) {
      if (!stopping_ && !exit_code_) stop({SIGTERM, /*preempted=*/false, /*whole_job=*/true});
    };
    const auto on_line = [this, on_lost](std::string_view line) {
      if (!exit_code_) deadline_.set(attachment::kSilenceSeconds, on_lost);
      if (const auto order = attachment::decode_order(line)) obey(*order);
    };
    orders_->start({on_line, on_lost});
    console_.err().write(this, std::string(attachment::kStartedMark) + '\n');
  }

  void obey(const attachment::Order& order) {
    using Action = attachment::Order::Action;
    if (order.action == Action::kPassSignal) return agent_->worker_group().pass_signal(order.signal);
    if (order.action == Action::kStop || order.action == Action::kPreempt) {
      if (!exit_code_) stop({order.signal, order.action == Action::kPreempt, /*whole_job=*/true});
      return;
    }
    agent_->status({order.stacks, order.profile_seconds}, [this, id = order.id](runs::Status status) {
      status.id = id;
      console_.err().write(this, std::string(attachment::kStatusMark) + encode(status));
    });
  }

  void pass_up(const attachment::AttemptScores& scores) {
    if (!orders_ || !settings_.environment.contains(channel::kTrialVariable)) return;
    console_.err().write(this, std::string(attachment::kScoresMark) + encode(scores));
  }

  void on_attempt(const report::Attempt& attempt) {
    if (settings_.output.print_events) {
      console_.err().write(this, event_line(recorder_->report().run, attempt));
    }
    const auto& start = agent_->last_start();
    if (!start || start->attempt != attempt.attempt) return;
    if (attempt.end_seconds) {
      const auto& cause = attempt.diagnosis.root_cause;
      if (cause) tell_as(reporting_node(attempt, start->nodes), events_->failure(attempt));
      return;
    }
    if (attempt.attempt > 0) tell_as(0, events_->restart(attempt));
    const auto could_start = [](const report::RankEvidence& rank) { return rank.start_error.empty(); };
    if (std::ranges::all_of(attempt.nodes.front().ranks, could_start)) tell_of_start();
  }

  /// Passes an event to the user's command, if this node has that place in its attempt.
  void tell_as(int node_rank, std::string event) {
    const auto& start = agent_->last_start();
    if (hook_ && start && start->assignment.node_rank == node_rank) hook_->send(std::move(event));
  }

  void tell_of_start() {
    if (!std::exchange(tells_of_start_, false)) return;
    console_.err().write(this, fmt::format("{}{}\n", attachment::kRunningMark, recorder_->report().run));
  }

  /// A node that has only left the job, or had no part in its last attempt, says nothing.
  void tell_of_end() {
    const auto& start = agent_->last_start();
    const auto& attempts = recorder_->report().attempts;
    if (start && !attempts.empty() && attempts.back().attempt == start->attempt) {
      tell_as(reporting_node(attempts.back(), start->nodes), events_->end());
    } else if (hook_ && attempts.empty() && settings_.job.node_rank.value_or(0) == 0) {
      hook_->send(events_->end());
    }
  }

  void finish(const rendezvous::Verdict& verdict) {
    exit_code_ = verdict.exit_code;
    recorder_->conclude(verdict.outcome, verdict.exit_code, verdict.reason);
    if (verdict.outcome != report::Outcome::kSucceeded) {
      agent_->disk().run([report = recorder_->report(), environment = settings_.environment] {
        leave_root_cause(report, environment);
      });
    }
    deadline_.set(kLastWritesSeconds, [this] {
      log::warning("the run's last files were not written within {} s", kLastWritesSeconds);
      sign_off();
    });
    // The run counts as finished, and the summary is printed, only once its files are whole.
    agent_->disk().then([this] { recorder_->close([this] { sign_off(); }); });
  }

  void sign_off() {
    deadline_.cancel();
    const report::Report& report = recorder_->report();
    if (orders_) {
      std::string line = std::string(attachment::kReportMark) + write_report(report);
      std::erase(line, '\n');
      console_.err().write(this, line + '\n');
    } else if (report.outcome != report::Outcome::kSucceeded) {
      console_.err().write(this, report::summary(report, os::shows_colour(STDERR_FILENO)));
    } else if (!report.attempts.empty() && report.attempts.back().diagnosis.swallowed) {
      log::warning("{}", report::swallowed_notice(report.attempts.back()));
    }
    const auto leave = [this] { console_.when_flushed([this] { io_.stop(); }); };
    if (std::exchange(has_signed_off_, true) || !hook_) return leave();
    tell_of_end();
    hook_->finish(leave);
  }

  boost::asio::io_context io_{1};
  const options::Settings& settings_;
  bool tells_of_start_;
  os::JobSignals signals_;
  output::Console console_;
  os::Timer deadline_;
  std::list<MetricsServer> metrics_servers_;
  std::optional<runs::RunRecorder> recorder_;
  std::optional<Events> events_;
  std::optional<EventHook> hook_;
  std::shared_ptr<os::LineSocket> orders_;
  std::optional<Agent> agent_;
  std::optional<runs::ControlServer> control_;
  bool stopping_ = false;
  bool has_signed_off_ = false;
  std::optional<int> exit_code_;
};

}  // namespace

int launch(const options::Settings& settings, bool attached) {
  os::raise_descriptor_limit();
  // The name is that of the run on the host where the user gave it.
  const auto origin =
      runs::Origin::here(attached ? "" : settings.name, settings.program.words, settings.environment);
  return Launcher(settings, origin, attached).run();
}

}  // namespace dtrain::agent
