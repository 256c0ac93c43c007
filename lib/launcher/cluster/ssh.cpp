#include "dtrain/launcher/cluster/ssh.hpp"

#include <sys/wait.h>

#include <cmath>
#include <csignal>
#include <deque>
#include <map>

#include "dtrain/common/text.hpp"
#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/os/job_signals.hpp"
#include "dtrain/launcher/os/keeper.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/pipe.hpp"
#include "dtrain/launcher/os/terminal.hpp"
#include "dtrain/launcher/output/stream.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "dtrain/launcher/runs/control.hpp"
#include "dtrain/launcher/runs/run_recorder.hpp"

namespace dtrain::cluster {
namespace {

namespace attachment = options::attachment;
using Action = attachment::Order::Action;
using Event = os::ChildEvent::Type;

/// When one host's launcher has ended, how long the others have to end by themselves.
constexpr double kStragglerSeconds = 3;
/// How long after the order to kill the connections are simply dropped.
constexpr double kLastWaitSeconds = 15;
/// sshd drops callers at random once ten are logging in (MaxStartups), and many hosts may share one as their
/// jump host. So this many log in at a time, and more only for as long as none is dropped.
constexpr size_t kFirstLogins = 8;
constexpr int kMostTries = 8;
constexpr double kFirstRetrySeconds = 0.1;
constexpr int kSshFailed = 255;
constexpr int kNotFound = 127;

/// Removes the first line that begins with `mark`, and returns the rest of it.
std::optional<std::string> take_marked_line(std::string& text, std::string_view mark) {
  const size_t start = text.find(mark);
  const size_t end = text.find('\n', start);
  if (end == std::string::npos) return std::nullopt;
  std::string line = text.substr(start + mark.size(), end - start - mark.size());
  text.erase(start, end + 1 - start);
  return line;
}

/// Whether ssh says that a server hung up before it had so much as greeted, and so has started nothing.
bool tells_of_drop(std::string_view text) {
  return text.contains("_exchange_identification") || text.contains("during banner exchange") ||
         text.contains("Connection closed by UNKNOWN");
}

/// One host's ssh.
struct Session {
  enum class State { kWaiting, kLoggingIn, kBackingOff, kRunning, kEnded };

  Session(boost::asio::io_context& io, const RemoteLaunch& launch)
      : plan(launch), host(launch.host), retry(io) {}

  const RemoteLaunch& plan;
  const std::string& host;
  State state = State::kWaiting;
  int tries = 0;
  os::Timer retry;
  std::optional<os::Keeper> keeper;
  std::shared_ptr<os::LineSocket> orders;
  std::optional<output::Stream> out;
  std::optional<output::Stream> err;
  std::string held;  ///< What ssh said of being dropped, which is shown only if no later try succeeds.
  std::optional<report::Report> report;

  bool ended() const { return state == State::kEnded; }
  void send(const std::string& line) const {
    if (orders) orders->send(line);
  }

  std::string explain_end(int status) const {
    const std::string errors(trim(err->tail()));
    const std::string_view last = trim(std::string_view(errors).substr(errors.rfind('\n') + 1));
    const int code = WIFEXITED(status) ? WEXITSTATUS(status) : kSshFailed;
    if (code == kNotFound) {
      return fmt::format("cannot start dtrain on {}: {}. Install it there, or give --remote-dtrain.", host,
                         last);
    }
    if (code == kSshFailed) {
      return fmt::format(
          "ssh cannot reach {}, or lost it: {}. Check that `ssh {} true` works without a prompt.", host, last,
          host);
    }
    return fmt::format("the launcher on {} ended with exit code {}: {}", host, code, last);
  }
};

class Driver {
 public:
  Driver(const options::CommandLine& line, const std::vector<RemoteLaunch>& plans,
         const os::Environment& environment, const runs::Origin& origin)
      : environment_(environment),
        tells_of_start_(line.has("detach")),
        elastic_(line.text("rdzv-backend", "static") != "static"),
        shutdown_timeout_(line.seconds("shutdown-timeout", 30)),
        signals_(io_, {SIGTERM, SIGINT, SIGHUP, SIGQUIT},
                 {.on_stop = [this](int signal) { on_stop_signal(signal); },
                  .on_pass = [this](int signal) { order_all({Action::kPassSignal, signal}); },
                  .on_resize = [] {}}),
        console_(io_),
        recorder_(io_, {.command = line.program().front(), .copy = line.text("report"), .origin = origin}),
        beat_timer_(io_),
        deadline_(io_) {
    for (const RemoteLaunch& plan : plans) sessions_.emplace_back(io_, plan);
    log_in();
    if (recorder_.run()) {
      control_.emplace(io_, *recorder_.run(),
                       runs::ControlServer::Handlers{
                           [this](const auto& request, auto reply) { ask_status(request, std::move(reply)); },
                           [this](bool) { stop({Action::kStop, SIGTERM}); }});
    }
    beat();
  }

  int run() {
    io_.run();
    return recorder_.report().exit_code.value_or(1);
  }

 private:
  using State = Session::State;

  void log_in() {
    size_t busy = std::ranges::count(sessions_, State::kLoggingIn, &Session::state);
    for (Session& session : sessions_) {
      if (session.state == State::kWaiting && busy++ < logins_) open(session);
    }
  }

  void open(Session& session) {
    os::Pipe input = os::open_socket_pair();
    os::Pipe out = os::open_pipe();
    os::Pipe err = os::open_pipe();
    const RemoteLaunch& plan = session.plan;
    session.state = State::kLoggingIn;
    session.held.clear();
    ++session.tries;
    session.orders = std::make_shared<os::LineSocket>(io_, std::move(input.writer), 0);
    session.orders->send(encode(plan.launch_request));
    session.out.emplace(io_, std::move(out.reader))
        .set_destinations({.sink = &console_.out(), .interactive = console_.interactive()});
    session.err.emplace(io_, std::move(err.reader))
        .set_destinations({.sink = &console_.err(),
                           .intercept = [this, &session](std::string& text) { intercept(session, text); }});
    std::vector<os::Launch> launches;
    launches.push_back({plan.command.front(), plan.command, environment_, std::move(input.reader),
                        std::move(out.writer), std::move(err.writer)});
    session.keeper.emplace(io_, std::move(launches),
                           [this, &session](const os::ChildEvent& event) { on_event(session, event); });
  }

  void intercept(Session& session, std::string& text) {
    if (take_marked_line(text, attachment::kStartedMark) && session.state == State::kLoggingIn) {
      session.state = State::kRunning;
      if (!dropped_) ++logins_;
      os::post(io_, [this] { log_in(); });
    }
    if (session.state == State::kLoggingIn && (tells_of_drop(text) || !session.held.empty())) {
      session.held += std::exchange(text, {});
    }
    if (take_marked_line(text, attachment::kRunningMark) && std::exchange(tells_of_start_, false)) {
      console_.err().write(this, fmt::format("{}{}\n", attachment::kRunningMark, recorder_.report().run));
    }
    while (const auto line = take_marked_line(text, attachment::kStatusMark)) {
      runs::Status status = runs::decode_status(*line).value_or(runs::Status{});
      if (const auto reply = status_replies_.extract(status.id)) reply.mapped()(std::move(status));
    }
    try {
      if (const auto line = take_marked_line(text, attachment::kReportMark)) {
        session.report = report::read_report(*line);
      }
    } catch (const Error& error) {
      text += fmt::format("dtrain: cannot read the report from {}: {}\n", session.host, error.what());
    }
  }

  void ask_status(const runs::StatusRequest& request, std::function<void(runs::Status)> reply) {
    const auto session = std::ranges::find(sessions_, State::kRunning, &Session::state);
    if (session == sessions_.end()) return reply({.state = "waiting"});
    status_replies_[++last_status_] = std::move(reply);
    session->send(encode(attachment::Order{.action = Action::kStatus,
                                           .id = last_status_,
                                           .stacks = request.stacks,
                                           .profile_seconds = request.profile_seconds}));
  }

  void beat() {
    for (const Session& session : sessions_) session.send("\n");
    beat_timer_.set(attachment::kBeatSeconds, [this] { beat(); });
  }

  void order_all(const attachment::Order& order) {
    for (const Session& session : sessions_) session.send(encode(order));
  }

  void on_stop_signal(int signal) {
    if (recorder_.report().exit_code) return io_.stop();
    log::info("{}",
              stop_signal_ != 0 ? "killing the workers" : "stopping the workers; a second time kills them");
    stop({signal == SIGTERM ? Action::kPreempt : Action::kStop, signal});
  }

  void stop(const attachment::Order& order) {
    order_all(order);
    deadline_.set(kLastWaitSeconds + (stop_signal_ == 0 ? shutdown_timeout_ : 0), [this] {
      for (Session& session : sessions_) {
        if (session.keeper) session.keeper->kill_all();
      }
    });
    if (stop_signal_ == 0) stop_signal_ = order.signal;
    for (Session& session : sessions_) {
      if (session.state != State::kWaiting && session.state != State::kBackingOff) continue;
      session.state = State::kEnded;
      session.retry.cancel();
    }
    finish_if_all_ended();
  }

  /// Returns whether the host will be tried again.
  bool back_off(Session& session) {
    if (session.held.empty() || session.tries == kMostTries || stop_signal_ != 0) return false;
    logins_ = std::exchange(dropped_, true) ? std::max<size_t>(std::min(logins_, kFirstLogins + 1) - 1, 1)
                                            : kFirstLogins;
    session.state = State::kBackingOff;
    session.retry.set(std::ldexp(kFirstRetrySeconds, session.tries - 1), [this, &session] {
      session.state = State::kWaiting;
      log_in();
    });
    return true;
  }

  void on_event(Session& session, const os::ChildEvent& event) {
    if (event.type != Event::kExited && event.type != Event::kStartFailed) return;
    session.out->finish();
    session.err->finish();
    os::post(io_, [this] { log_in(); });
    if (session.state == State::kLoggingIn && back_off(session)) return;
    session.state = State::kEnded;
    if (!session.held.empty()) console_.err().write(this, session.held);
    // An elastic job may go on without this host, so the last to end knows best. Otherwise the first does.
    const bool decides = elastic_ || !decided_;
    if (decides && session.report) {
      outcome_ = session.report;
      failure_.clear();
    } else if (decides && stop_signal_ == 0) {
      failure_ = session.explain_end(event.status);
      if (elastic_) log::warning("{}", failure_);
    } else if (!outcome_) {
      outcome_ = session.report;
    }
    decided_ = true;
    if (!elastic_ && !deadline_.pending()) {
      deadline_.set(kStragglerSeconds, [this] { stop({Action::kStop, SIGTERM}); });
    }
    finish_if_all_ended();
  }

  void finish_if_all_ended() {
    if (!std::ranges::all_of(sessions_, &Session::ended) || recorder_.report().exit_code) return;
    deadline_.cancel();
    report::Report result = outcome_.value_or(
        report::Report{.outcome = report::Outcome::kStopped, .exit_code = 128 + stop_signal_});
    if (!failure_.empty() && result.outcome != report::Outcome::kSucceeded) {
      result.outcome = report::Outcome::kFailed;
      result.exit_code = result.attempts.empty() ? 1 : 128 + SIGKILL;
      result.reason = failure_;
    }
    recorder_.conclude_as(std::move(result));
    recorder_.close([this] {
      if (recorder_.report().outcome != report::Outcome::kSucceeded) {
        console_.err().write(this, report::summary(recorder_.report(), os::shows_colour(STDERR_FILENO)));
      }
      console_.when_flushed([this] { io_.stop(); });
    });
  }

  boost::asio::io_context io_{1};
  const os::Environment& environment_;
  bool tells_of_start_;
  bool elastic_;
  double shutdown_timeout_;
  os::JobSignals signals_;
  output::Console console_;
  runs::RunRecorder recorder_;
  std::deque<Session> sessions_;
  size_t logins_ = kFirstLogins;  ///< How many may be under way.
  bool dropped_ = false;
  std::optional<runs::ControlServer> control_;
  std::map<int, std::function<void(runs::Status)>> status_replies_;
  int last_status_ = 0;
  os::Timer beat_timer_;
  os::Timer deadline_;

  int stop_signal_ = 0;
  bool decided_ = false;
  std::optional<report::Report> outcome_;
  std::string failure_;  ///< Of a host that sent no report.
};

}  // namespace

int launch_over_ssh(const options::CommandLine& line, const std::vector<Host>& hosts,
                    const os::Environment& environment) {
  os::raise_descriptor_limit();
  const std::vector<RemoteLaunch> plans = plan_remote_launches(line, hosts, environment);
  return Driver(line, plans, environment,
                runs::Origin::here(options::read_name(line), line.program(), environment))
      .run();
}

}  // namespace dtrain::cluster
