#include "agent.hpp"

#include "dtrain/common/clock.hpp"
#include "dtrain/common/overloaded.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/job/endings_file.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "environment.hpp"

namespace dtrain::agent {
namespace {

using namespace rendezvous;

constexpr double kHealthCheckSeconds = 300;

Node::Setup node_setup(const options::Settings& settings, WorkerGroup& worker_group) {
  return {.join = {.node = random_hex(16),
                   .rules = settings.job.rules,
                   .host = os::host_name(),
                   .node_rank = settings.job.node_rank,
                   .workers = settings.workers(),
                   .role = settings.role,
                   .command = CommandDigest::of(settings.program.words),
                   .obstacle = settings.program.obstacle},
          .shutdown_timeout = settings.shutdown_timeout,
          .checks_health = !settings.health_check.empty() || worker_group.gpus().has_value(),
          .evidence = [&worker_group](bool in_full) { return worker_group.evidence(in_full); }};
}

CoordinatorLink::Setup link_setup(const job::Settings& job) {
  return {.backend = job.backend,
          .endpoint = (job.backend == Backend::kEtcd ? "etcd://" : "") + job.endpoints.front().text(),
          .local_address = job.local_address,
          .etcd_lease_seconds = job.etcd_lease_seconds,
          .endings = job.backend != Backend::kEtcd && (job.rules.max_nodes > 1 || job.once)
                         ? job::load_endings()
                         : "",
          .once = job.once};
}

}  // namespace

Agent::Agent(boost::asio::io_context& io, const options::Settings& settings, output::Console& console,
             runs::RunRecorder& recorder, bool speaks_for_job, Handlers handlers)
    : io_(io),
      settings_(settings),
      recorder_(recorder),
      speaks_for_job_(speaks_for_job),
      handlers_(std::move(handlers)),
      layout_(io, settings, console, recorder),
      worker_group_(
          io, settings, layout_,
          {[this] { on_worker_group_change(); },
           [this](Worker& worker, const channel::Up& message) { on_worker_message(worker, message); }}),
      tracker_(io, worker_group_, recorder, [this](Timings timings) { node().pass_on(std::move(timings)); }),
      participant_(node_setup(settings, worker_group_), link_setup(settings.job), monotonic_seconds()),
      network_(io, settings.job, [this]() -> CoordinatorLink& { return link(); }),
      timer_(io),
      quiet_timer_(io) {
  schedule();
}

Node& Agent::node() {
  schedule();
  return participant_.node(monotonic_seconds());
}

CoordinatorLink& Agent::link() {
  schedule();
  return participant_.link(monotonic_seconds());
}

void Agent::schedule() {
  if (!std::exchange(scheduled_, true)) os::post(io_, [this] { advance(); });
}

void Agent::advance() {
  scheduled_ = false;
  std::vector<Action> actions = participant_.advance(monotonic_seconds());
  const Node& state = participant_.node();
  if (!state.job().launch.empty()) recorder_.set_max_restarts(state.rules().max_restarts);
  for (Action& action : actions) {
    std::visit(Overloaded{[this](NodeAction& own) { perform(std::move(own)); },
                          [this](NetworkAction& theirs) { network_.perform(std::move(theirs)); }},
               action);
  }
  if (!state.connected() || state.verdict()) {
    for (const auto& [id, answer] : std::exchange(queries_, {})) answer({.nodes = own_evidence()});
  }
  if (state.start() == nullptr) {
    link_tester_.reset();
    tracker_.end();
    const bool is_under_way = state.job().attempts > 0 && state.job().sequel == Sequel::kRestart;
    if (is_under_way && state.connected() && !state.verdict() && !state.rules().fixed_ranks) {
      handlers_.on_standing_by();
    }
  }
  if (participant_.deadline() == kNever) return timer_.cancel();
  timer_.set(participant_.deadline() - monotonic_seconds(), [this] { schedule(); });
}

void Agent::perform(NodeAction action) {
  std::visit(Overloaded{
                 [&](StartWorkers& order) { start_workers(order.start); },
                 [&](StopWorkers& order) {
                   note_trouble();
                   worker_group_.stop(order);
                 },
                 [&](KillWorkers&) {
                   note_trouble();
                   worker_group_.kill();
                 },
                 [&](SuspendWorkers& order) { worker_group_.suspend(order.suspend); },
                 [&](SampleWorkers& order) {
                   worker_group_.sample(order.survey.keep,
                                        [this, id = order.survey.id] { node().on_sampled(id); });
                 },
                 [&](DismissWorkers& order) {
                   cancel_health_check();
                   worker_group_.dismiss(order.succeeded, [this] { node().on_dismissed(); });
                 },
                 [&](CheckHealth&) { check_health(); },
                 [&](OpenPort&) { open_port(); },
                 [&](TestLinks& order) {
                   if (!link_tester_) return;
                   link_tester_->test(order.addresses, [this](std::vector<bool> reached) {
                     node().pass_on(LinksTested{std::move(reached)});
                   });
                 },
                 [&](Answer& answer) {
                   if (auto query = queries_.extract(answer.id)) query.mapped()(std::move(answer));
                 },
                 [&](channel::ProfileRequest& request) { worker_group_.request_profiles(request); },
                 [&](Stragglers& news) {
                   const std::vector<report::Straggler> fresh = tracker_.update(news);
                   if (fresh.empty()) return;
                   if (speaks_for_job_) log::info("{}", some_of(report::describe(fresh), 4, "\n        "));
                   handlers_.on_stragglers(fresh);
                 },
                 [&](LongWait& wait) {
                   handlers_.on_long_wait(wait);
                   if (speaks_for_job_) {
                     log::info("{}", trim(report::waiting_notice(wait.seconds, wait.stalled, wait.cause)));
                   }
                 },
                 [&](RecordAttempt& order) { record(std::move(order.attempt)); },
                 [&](Say& say) {
                   if (say.level == Say::Level::kJobNews && !speaks_for_job_) return;
                   log::write(say.level == Say::Level::kWarning ? log::Level::kWarning : log::Level::kInfo,
                              say.text);
                 },
                 [&](ExitLauncher& exit) {
                   network_.close();
                   handlers_.on_finished(std::move(exit.verdict));
                 },
             },
             action);
}

void Agent::leave(Leave leave) {
  leave.in_step = settings_.job.in_step && leave.preempted;
  node().leave(leave);
}

void Agent::status(const runs::StatusRequest& request, std::function<void(runs::Status)> reply) {
  const Node& state = participant_.node();
  auto answer = [this, &state, reply = std::move(reply)](Answer found) {
    runs::Status status{.state = "waiting",
                        .restarts = state.job().restarts,
                        .nodes = std::move(found.nodes),
                        .stragglers = tracker_.stragglers(),
                        .profiles = std::move(found.profiles)};
    if (state.start() != nullptr) {
      if (worker_group_.phase() != WorkerPhase::kStopped || state.connected()) {
        status.state = worker_group_.stopping() ? "stopping" : "running";
      }
      if (worker_group_.suspended()) status.state = "suspended";
      status.attempt = state.start()->attempt;
    } else if (!status.nodes.empty()) {
      status.state = "standing by";
    }
    reply(std::move(status));
  };
  if (state.connected() && !state.verdict()) {
    queries_[++last_query_] = std::move(answer);
    node().pass_on(Query{last_query_, request.stacks, request.profile_seconds});
  } else if (state.start() != nullptr && request.stacks && !state.verdict()) {
    worker_group_.sample(/*keep=*/false, [this, answer] { answer({.nodes = own_evidence()}); });
  } else {
    answer({.nodes = own_evidence()});
  }
}

std::vector<report::NodeEvidence> Agent::own_evidence() {
  if (participant_.node().start() == nullptr) return {};
  report::NodeEvidence own = worker_group_.evidence(/*in_full=*/false);
  for (report::RankEvidence& rank : own.ranks) {
    if (worker_group_.suspended()) rank.process_state = 'T';
  }
  return {std::move(own)};
}

void Agent::start_workers(const Start& start) {
  cancel_health_check();
  link_tester_.reset();
  tracker_.begin(start);
  quiet_ = {};
  quiet_timer_.cancel();
  last_start_ = start;
  route_ = network_.route(start);
  worker_group_.start(participant_.node().rules(), start, route_);
}

void Agent::on_worker_group_change() {
  if (worker_group_.any_failed()) note_trouble();
  node().on_workers({worker_group_.phase(), worker_group_.all_started(), worker_group_.any_failed()});
}

void Agent::on_worker_message(Worker& worker, const channel::Up& message) {
  if (participant_.node().start() == nullptr) return;
  if (const auto* figures = std::get_if<channel::Figures>(&message)) tracker_.add(worker, *figures);
  const auto* scores = std::get_if<channel::Scores>(&message);
  if (scores != nullptr && worker.rank() == 0) handlers_.on_scores(attempt(), *scores);
  if (worker_group_.stopping()) return;
  std::visit(
      Overloaded{
          [&](const channel::Waiting& waiting) { node().pass_on(Stalled{attempt(), waiting.seconds}); },
          [&](const channel::Active&) { note_progress(); },
          [&](const channel::Figures&) {
            note_progress();
            note_recovery(/*has_stepped=*/true);
          },
          [&](const channel::Progress& progress) {
            note_progress();
            tracker_.add(worker, progress);
          },
          [&](const channel::Profile& profile) {
            node().pass_on(Profiled{attempt(), worker.rank(), profile});
          },
          [](const auto&) {},
      },
      message);
}

void Agent::note_progress() {
  const bool is_first = !quiet_.has_begun();
  quiet_.note_progress(monotonic_seconds());
  if (is_first) {
    check_quiet({worker_group_.output_bytes(), worker_group_.written_bytes()}, /*was_quiet=*/false);
  }
}

/// Goes on for as long as the attempt does. Its arguments are from the check before.
void Agent::check_quiet(Written before, bool was_quiet) {
  if (participant_.node().start() == nullptr || worker_group_.stopping()) return;
  const double now = monotonic_seconds();
  const double interval = check_interval(settings_.job.rules);
  const Written written{worker_group_.output_bytes(), worker_group_.written_bytes()};
  const bool has_written =
      written.output_bytes != before.output_bytes || written.all_bytes > before.all_bytes + kSavingBytes;
  if (has_written || worker_group_.suspended() || now - quiet_checked_ > 3 * interval + 1) {
    quiet_.note_output(now);  // Nor is it a stall if the whole job was suspended.
  }
  quiet_checked_ = now;
  const bool is_quiet = quiet_.quiet_seconds(now) > 2 * interval;
  if (is_quiet || was_quiet) {
    node().pass_on(Quiet{attempt(), is_quiet ? quiet_.quiet_seconds(now) : 0, quiet_.longest_pause()});
  }
  quiet_timer_.set(interval, [this, written, is_quiet] { check_quiet(written, is_quiet); });
}

void Agent::check_health() {
  cancel_health_check();
  // A job of one node has no other to use, so its first workers start while NVML does.
  if (!worker_group_.gpus() || (!last_start_ && settings_.job.rules.max_nodes == 1)) {
    return run_health_command();
  }
  worker_group_.gpus()->check([this](const std::string& obstacle) {
    obstacle.empty() ? run_health_command() : node().on_health("found that " + obstacle);
  });
}

void Agent::cancel_health_check() {
  health_check_.reset();
  if (worker_group_.gpus()) worker_group_.gpus()->cancel_check();
}

void Agent::run_health_command() {
  if (settings_.health_check.empty()) return node().on_health("");
  health_check_.emplace(
      io_, ShellCommand::Options{.command = settings_.health_check, .timeout_seconds = kHealthCheckSeconds},
      settings_.environment, [this](std::string failure) {
        health_check_.reset();
        node().on_health(std::move(failure));
      });
}

void Agent::open_port() {
  const uint16_t port = link_tester_.emplace(io_).port();
  node().pass_on(PortOpen{port != 0 ? os::Endpoint{route_.own_host, port}.text() : ""});
}

void Agent::record(report::Attempt attempt) {
  const bool has_started = !attempt.end_seconds;
  if (has_started) note_recovery(/*has_stepped=*/false);
  const report::Attempt* known = recorder_.concluded(attempt.attempt);
  if (known != nullptr) {
    attempt.lost_seconds = known->lost_seconds;
    attempt.failed_seconds = known->failed_seconds;
  }
  if (known == nullptr) handlers_.on_attempt(attempt);
  recorder_.record(std::move(attempt));
}

void Agent::note_trouble() {
  if (!troubled_since_) troubled_since_ = monotonic_seconds();
}

void Agent::note_recovery(bool has_stepped) {
  if (worker_group_.any_failed()) return;
  if (troubled_since_) recovering_since_ = std::exchange(troubled_since_, std::nullopt);
  const report::Attempt* before = recorder_.concluded(attempt() - 1);
  if (!recovering_since_ || before == nullptr) return;
  report::Attempt record = *before;
  record.lost_seconds = monotonic_seconds() - *recovering_since_;
  record.failed_seconds = tracker_.seconds() - *record.lost_seconds;
  if (has_stepped) recovering_since_.reset();
  recorder_.record(std::move(record));
}

}  // namespace dtrain::agent
