#include "dtrain/launcher/agent/agent.hpp"

#include <csignal>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/overloaded.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/report/text.hpp"

namespace dtrain::agent {
namespace {

using namespace rendezvous;
using report::Outcome;

/// Beyond the shutdown timeout, how long a leaving node waits for the coordinator to conclude the attempt.
constexpr double kFarewellSeconds = 15;

Join join_request(const options::Settings& settings) {
  return {.node = random_hex(16),
          .rules = settings.job.rules,
          .host = os::host_name(),
          .node_rank = settings.job.node_rank,
          .workers = settings.workers(),
          .role = settings.role};
}

}  // namespace

Agent::Agent(boost::asio::io_context& io, const options::Settings& settings, output::Console& console,
             runs::Recorder& recorder, bool speaks_for_job, Handlers handlers)
    : io_(io),
      settings_(settings),
      recorder_(recorder),
      speaks_for_job_(speaks_for_job),
      handlers_(std::move(handlers)),
      layout_(io, settings, console, recorder),
      crew_(
          io, settings, layout_,
          {[this] { on_crew_change(); }, [this](const channel::Up& message) { on_worker_message(message); }}),
      rules_(settings.job.rules),
      alone_timer_(io),
      leave_timer_(io),
      news_timer_(io),
      link_(io, settings.job, join_request(settings),
            {.on_message = [this](Down message) { on_message(std::move(message)); },
             .on_outage = [this] { act_alone(); },
             .on_coordinator_lost = [this] { on_coordinator_lost(); },
             .on_failure = [this](const std::string& reason,
                                  bool refused) { on_link_failure(reason, refused); }}) {}

void Agent::leave(Leave leave) {
  const Verdict stopped{Outcome::kStopped, 128 + leave_.value_or(leave).signal};
  if (leave_) {
    if (current_ || finishing_) crew_.kill();
    // Another node's workers may take their whole timeout, and the user has had enough of waiting.
    if (rules_.max_nodes > 1) leave_timer_.set(1, [this, stopped] { finish(stopped); });
    return;
  }
  leave_ = leave;
  if (finishing_) return;
  health_check_.reset();
  link_.send(leave);
  if (current_) crew_.stop({.signal = leave.signal});
  leave_timer_.set(settings_.shutdown_timeout + kFarewellSeconds, [this, stopped] { finish(stopped); });
  act_alone();
}

void Agent::status(bool stacks, std::function<void(runs::Status)> reply) {
  auto answer = [this, reply = std::move(reply)](std::vector<report::NodeEvidence> nodes) {
    runs::Status status{.state = "waiting", .restarts = past_.restarts, .nodes = std::move(nodes)};
    if (current_) {
      status.state = crew_.stopping() ? "stopping" : "running";
      status.attempt = current_->start.attempt();
    } else if (!status.nodes.empty()) {
      status.state = "standing by";
    }
    reply(std::move(status));
  };
  if (link_.up() && !finishing_) {
    queries_[++last_query_] = std::move(answer);
    link_.send(Query{last_query_, stacks});
  } else if (current_ && stacks) {
    crew_.sample(/*keep=*/false, [this, answer] { answer({evidence(false)}); });
  } else {
    answer(current_ ? std::vector{evidence(false)} : std::vector<report::NodeEvidence>());
  }
}

void Agent::on_message(Down message) {
  if (finishing_) return;
  std::visit(Overloaded{
                 [&](Welcome& welcome) { on_welcome(welcome); },
                 [&](Notice& notice) { tell(notice.text); },
                 [&](Start& start) { on_start(start); },
                 [&](Survey& survey) { on_survey(survey); },
                 [&](Stop& stop) { on_stop(stop); },
                 [&](Ended& ended) { on_ended(std::move(ended)); },
                 [&](Verdict& verdict) { finish(std::move(verdict)); },
                 [&](Answer& answer) { on_answer(std::move(answer)); },
                 [](auto&) {},  // The link's business.
             },
             message);
}

void Agent::on_welcome(const Welcome& welcome) {
  if (welcome.rules.max_restarts != rules_.max_restarts) {
    log::warning("the job has --max-restarts {}, which overrides this node's {}", welcome.rules.max_restarts,
                 rules_.max_restarts);
  }
  rules_ = welcome.rules;
  coordinator_has_ = welcome.concluded;
  recorder_.set_max_restarts(rules_.max_restarts);
  alone_timer_.cancel();
  if (leave_) link_.send(*leave_);
  if (welcome.member) return observe();
  if (!current_) return say_ready();
  if (!current_->abandoned) log::warning("the job has gone on without this node; stopping its workers");
  abandon(Loss::kEvicted);
}

void Agent::on_start(const Start& start) {
  if (current_ || recorder_.concluded(start.attempt()) != nullptr) return;  // A reminder.
  health_check_.reset();
  current_ = {.start = start};
  past_ = start.job;
  job_started_ = monotonic_seconds() - start.job.seconds;
  last_node_rank_ = start.seat.node_rank;
  if (start.attempt() > 0 || rules_.max_nodes > 1) {
    const std::string budget =
        start.job.restarts > 0 ? fmt::format(" (restart {} of {})", start.job.restarts, rules_.max_restarts)
                               : "";
    const std::string nodes = rules_.max_nodes > 1 ? " on " + counted(start.job.nodes, "node") : "";
    tell(fmt::format("starting attempt {}{} with {}{}", start.attempt() + 1, budget,
                     counted(start.world_size, "worker"), nodes));
  }
  crew_.start(rules_, start, link_.route(start));
  if (leave_) crew_.stop({.signal = leave_->signal});
}

void Agent::on_survey(const Survey& survey) {
  if (!current_) return;
  current_->in_doubt = current_->in_doubt || survey.keep;
  if (survey.sample) {
    crew_.sample(survey.keep, [this, id = survey.id] { observe(id); });
  } else {
    observe(survey.id);
  }
}

void Agent::on_stop(const Stop& stop) {
  if (!current_ || std::exchange(current_->stop_told, true)) return;
  if (!troubled_since_) troubled_since_ = monotonic_seconds();
  crew_.stop({.signal = SIGTERM,
              .halt = stop.may_go_on && !leave_,
              .culprits = {stop.culprits.begin(), stop.culprits.end()}});
  if (leave_) return;
  // If the job ends here, the summary says it all, unless stopping takes long enough to wonder.
  const auto announce = [this, reason = stop.reason] { tell(reason + "; stopping the workers"); };
  if (stop.may_go_on) {
    announce();
  } else {
    news_timer_.set(0.5, announce);
  }
}

void Agent::on_ended(Ended ended) {
  coordinator_has_ = std::max(coordinator_has_, ended.attempt.attempt + 1);
  past_.restarts = std::max(past_.restarts, ended.restarts);
  const bool ours = current_ && current_->start.attempt() == ended.attempt.attempt;
  record(std::move(ended.attempt));
  // An evicted node may hear of the end while its workers still run. A Welcome then follows.
  if (ours && crew_.stage() != Stage::kRunning) current_.reset();
  news_timer_.cancel();
  if (ended.say_ready && !current_) say_ready();
}

void Agent::on_answer(Answer answer) {
  if (auto query = queries_.extract(answer.id)) query.mapped()(std::move(answer.nodes));
}

void Agent::on_crew_change() {
  if (!current_) return;
  if (crew_.any_failed() && !troubled_since_) troubled_since_ = monotonic_seconds();
  if (current_->abandoned) {
    if (crew_.stage() == Stage::kStopped) conclude_alone();
    return;
  }

  const bool announce = !current_->announced && crew_.all_started() && !crew_.stopping();
  const bool failing = (crew_.any_failed() || current_->in_doubt) && !crew_.stopping();
  if (announce || failing || crew_.stage() != current_->reported) observe();
  if (announce) {
    current_->announced = true;
    if (settings_.program.kind != options::Program::Kind::kEngine && !crew_.any_failed()) note_recovery();
    const Start& start = current_->start;
    record({.attempt = start.attempt(),
            .world_size = start.world_size,
            .start_seconds = start.job.seconds,
            .nodes = {evidence(false)}});
  }
  act_alone();
}

void Agent::on_worker_message(const channel::Up& message) {
  if (!current_ || crew_.stopping()) return;
  if (const auto* waiting = std::get_if<channel::Waiting>(&message)) {
    link_.send(Stalled{current_->start.attempt(), waiting->seconds});
  } else if (const auto* progress = std::get_if<channel::Progress>(&message)) {
    if (!crew_.any_failed()) note_recovery();
    if (progress->loss || !progress_ || !progress_->loss) progress_ = *progress;
    if (progress->loss) recorder_.record(report::LossPoint{progress->step, *progress->loss});
  }
}

void Agent::observe(int survey) {
  if (!current_) return;
  // The answer to a passing survey is not kept, so it does not count as news of the stage.
  if (survey == 0) current_->reported = crew_.stage();
  const bool in_full = crew_.any_failed() || crew_.stopping() || current_->in_doubt;
  link_.send(Observed{current_->start.attempt(), current_->reported, survey, evidence(in_full)});
}

report::NodeEvidence Agent::evidence(bool in_full) {
  report::NodeEvidence node = crew_.evidence(in_full);
  if (leave_) node.stop_signal = leave_->preempted || leave_->signal != SIGTERM ? leave_->signal : SIGINT;
  return node;
}

void Agent::say_ready() {
  if (leave_) return;
  const auto send = [this](std::string unhealthy) {
    Ready ready{.unhealthy = std::move(unhealthy), .past = past_, .last_node_rank = last_node_rank_};
    ready.past.seconds = monotonic_seconds() - job_started_;
    const report::Attempt* last = recorder_.concluded(past_.attempts - 1);
    if (last != nullptr && last->attempt >= coordinator_has_) ready.last_attempt = *last;
    link_.send(std::move(ready));
  };
  if (settings_.health_check.empty()) return send("");
  health_check_.emplace(io_, settings_.health_check, settings_.environment,
                        [this, send](std::string failure) {
                          health_check_.reset();
                          send(std::move(failure));
                        });
}

void Agent::record(report::Attempt attempt) {
  const report::Attempt* known = recorder_.concluded(attempt.attempt);
  if (known != nullptr) attempt.lost_seconds = known->lost_seconds;
  if (known == nullptr) handlers_.on_attempt(attempt);
  recorder_.record(std::move(attempt));
}

void Agent::note_recovery() {
  const report::Attempt* before = recorder_.concluded(current_->start.attempt() - 1);
  if (!troubled_since_ || before == nullptr) return;
  report::Attempt attempt = *before;
  attempt.lost_seconds = monotonic_seconds() - *std::exchange(troubled_since_, std::nullopt);
  recorder_.record(std::move(attempt));
}

void Agent::finish(Verdict verdict) {
  if (std::exchange(finishing_, true)) return;
  for (os::Timer* timer : {&alone_timer_, &leave_timer_, &news_timer_}) timer->cancel();
  health_check_.reset();
  const bool succeeded = verdict.outcome == Outcome::kSucceeded;
  crew_.dismiss(succeeded, [this, verdict = std::move(verdict)] {
    if (current_ && recorder_.concluded(current_->start.attempt()) == nullptr) record(own_account());
    link_.close([this, verdict] { handlers_.on_finished(verdict); });
  });
}

void Agent::tell(const std::string& news) const {
  if (speaks_for_job_) log::info("{}", trim(news));
}

}  // namespace dtrain::agent
