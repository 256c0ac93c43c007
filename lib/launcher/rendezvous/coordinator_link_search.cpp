// How a link finds its coordinator. Each round reads the record of the job, and then either listens or dials.

#include <cmath>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/os/endpoint.hpp"
#include "dtrain/launcher/rendezvous/coordinator_link.hpp"

namespace dtrain::rendezvous {
namespace {

using Result = Election::Result;

constexpr double kLastLookSeconds = 3;
/// A stalled home folder does not keep a node from its coordinator.
constexpr double kReadSeconds = 0.5;
constexpr double kFirstRetrySeconds = 0.005;
/// A successor has seen the same loss, and is opening its port.
constexpr double kFirstRetryAfterLossSeconds = 0.001;
constexpr double kLongestRetrySeconds = 0.25;
constexpr double kNoticeSeconds = 2;

/// Whether running the job again could not be what was meant. One that was stopped or lost a node resumes.
bool is_conclusive(const Verdict& verdict) {
  return verdict.outcome != report::Outcome::kStopped && verdict.exit_code != kNodeLostExitCode &&
         verdict.reason.empty();
}

}  // namespace

void CoordinatorLink::search() {
  const Rules& rules = node_.rules();
  // An elastic job can do without this node, and would only be disturbed by it.
  if (rules.min_nodes < rules.max_nodes && !node_.obstacle().empty()) {
    return node_.give_up({report::Outcome::kFailed, kStartFailedExitCode, node_.obstacle()},
                         /*superseded=*/false);
  }
  const bool awaits_return = known_.id.empty() && node_.job().attempts > 0;
  const double patience = awaits_return ? rules.replacement_timeout : rules.join_timeout;
  // The record is read once more first: a node that was suspended for all that time has not yet looked.
  if (out_.reached(down_since_ + patience) &&
      (tries_ > 0 || out_.reached(down_since_ + patience + kLastLookSeconds))) {
    return fail(
        fmt::format(
            "gave up after {} on the coordinator at {}: {}. Check that its node is up and the port open.",
            duration_text(patience), where(known_.address), problem_),
        /*refused=*/false);
  }
  if (known_.id.empty() && !told_of_wait_ && out_.reached(down_since_ + kNoticeSeconds)) {
    told_of_wait_ = true;
    out_.say(Say::Level::kInfo, fmt::format("waiting up to {} for the coordinator at {}: {}",
                                            duration_text(patience), setup_.endpoint, problem_));
  }
  while (!host_ && !node_.verdict() && out_.reached(step_deadline_)) {
    step_ == Step::kPause ? begin_round() : choose_place();
  }
}

void CoordinatorLink::next_step(Step step, double seconds) {
  step_ = step;
  step_deadline_ = out_.now + seconds;
  ++round_;
}

Election::Callback CoordinatorLink::in_this_round(std::function<void(Result)> callback) {
  return [this, round = round_, callback = std::move(callback)](Result result) {
    if (round == round_) return callback(result);
    if (!host_) election_->resign();  // It may have won, after the old coordinator was heard again.
  };
}

void CoordinatorLink::retry(const std::string& problem) {
  problem_ = problem;
  drop(dialled_);
  const double first = node_.job().attempts > 0 ? kFirstRetryAfterLossSeconds : kFirstRetrySeconds;
  next_step(Step::kPause,
            std::min(first * std::pow(1.5, static_cast<double>(tries_++)), kLongestRetrySeconds));
}

void CoordinatorLink::begin_round() {
  if (election_) {
    // etcd may be out of reach, or name a lock whose lease has yet to run out.
    if (referral_) return dial(*std::exchange(referral_, std::nullopt));
    if (tries_ == 0 && !known_.id.empty() && out_.now < known_.lease_until) return dial(known_.address);
    next_step(Step::kAnswer, kNever);
    return election_->look(in_this_round([this](Result result) { on_look(result); }));
  }
  if (node_.job().launch.empty() && setup_.once && apply_endings()) return;
  // Within its lease, a node has missed nothing.
  if (node_.job().attempts == 0 || out_.now < known_.lease_until || reading_endings_) return choose_place();
  reading_endings_ = true;
  out_.add(ReadEndings{});
  next_step(Step::kRecord, kReadSeconds);
}

void CoordinatorLink::on_endings(std::string endings) {
  reading_endings_ = false;
  endings_ = std::move(endings);
  if (state_ == State::kSearching && !host_ && !apply_endings() && step_ == Step::kRecord) choose_place();
}

/// Returns whether the record shows that this node's job has ended.
bool CoordinatorLink::apply_endings() {
  const auto is_ours = [this](const Ending& ending) {
    return ending.launch == node_.job().launch ||
           (setup_.once && ending.job_id == node_.rules().job_id && is_conclusive(ending.verdict));
  };
  const std::vector<Ending> endings = read_endings(endings_);
  const auto found = std::ranges::find_if(endings, is_ours);
  if (found == endings.end()) return false;
  Ending ending = *found;
  out_.say(Say::Level::kInfo, "the job has already ended");
  if (ending.verdict.reason.empty() && ending.verdict.outcome != report::Outcome::kSucceeded) {
    ending.verdict.reason = "the job ended without this node; the other nodes' reports say why";
  }
  node_.receive(std::move(ending));
  return true;
}

void CoordinatorLink::choose_place() {
  const bool is_new = node_.job().attempts == 0 && known_.id.empty() && !known_.own_process && !referral_;
  if (out_.now < inherits_until_) return listen(/*only_at_endpoint=*/false);
  if (is_new) return listen(/*only_at_endpoint=*/true);
  dial(next_address());
}

/// A coordinator that is only silent may still have the job, or have handed it to its successor. The endpoint
/// may have a new launcher meanwhile, which is not to be given the launch until that coordinator is known to
/// be gone.
std::string CoordinatorLink::next_address() const {
  const Update& update = node_.update();
  std::vector<std::string> others = update.next_in_line;
  if (!known_.id.empty() && update.successor && !update.successor->empty()) {
    others.insert(others.begin(), *update.successor);
  }
  if (known_.id.empty() && referral_ && !listening_) others.insert(others.begin(), "");
  std::erase_if(others, [this](const std::string& address) {
    return !address.empty() && address == known_.own_address;
  });
  if (tries_ % 2 == 1 && !others.empty()) return others[tries_ / 2 % others.size()];
  return known_.id.empty() ? referral_.value_or("") : known_.address;
}

void CoordinatorLink::on_look(Result result) {
  const bool has_coordinator = !known_.id.empty() && !known_.address.empty();
  const auto try_again = [&](const std::string& problem) {
    has_coordinator ? dial(known_.address) : retry(problem);
  };
  if (result == Result::kNoAnswer) return try_again(election_->problem());
  const Election::View& view = election_->view();
  endings_ = view.ended;
  if (apply_endings()) return;
  if (const JobState& ours = node_.job(); ours.attempts > 0) {
    const std::string recorded = read_state(view.ledger).launch;
    if (recorded.empty()) {
      return try_again(
          "etcd has lost its record of this launch, so start this node again to begin a new one");
    }
    if (recorded != ours.launch) {
      return fail("a later launch of this job has taken its place", /*refused=*/true);
    }
  }
  if (!view.lock.empty() && view.lock != stale_lock_ && !election_->names_us()) return dial(view.holder());
  // Workers that could not go on without the silent coordinator's are better left to train until it is back.
  const bool of_use = node_.job().can_go_on(node_.rules()) && (node_.update().can_shrink || !node_.trains());
  if (has_coordinator && !of_use) return dial(known_.address);
  if (out_.now < stands_from_) return retry("no other node has taken the lock");
  listen(/*only_at_endpoint=*/false);
}

void CoordinatorLink::listen(bool only_at_endpoint) {
  next_step(Step::kPort, kNever);
  if (listening_) return on_listening(Listening(*listening_));
  out_.add(Listen{only_at_endpoint});
}

void CoordinatorLink::on_listening(const Listening& listening) {
  if (listening.port != 0) listening_ = listening;
  if (state_ != State::kSearching || step_ != Step::kPort) return;
  if (!listening.mistake.empty()) return fail(listening.mistake, /*refused=*/true);
  if (!listening_) return dial(next_address());
  if (election_) return stand();

  const bool inherits = node_.job().attempts > 0 || referral_;
  // The lease is checked again, since this process may have been suspended while the port was opened.
  if (inherits && out_.now >= inherits_until_) {
    stop_listening();
    return retry(problem_);
  }
  if (!listening.at_endpoint) rival_address_ = "";
  const bool moves = setup_.backend == Backend::kDynamic && node_.rules().max_nodes > 1;
  host({.term = inherits ? node_.job().term + 1 : 0,
        .names_successor = moves,
        .predecessor_gone = true,
        .may_be_redundant = moves && !inherits});
}

void CoordinatorLink::stand() {
  const std::string& advertised = setup_.local_address;
  const std::string address =
      os::Endpoint{advertised.empty() ? election_->view().own_host : advertised, listening_->port}.text();
  const JobState recorded = read_state(election_->view().ledger);
  next_step(Step::kAnswer, kNever);
  const auto on_result = [=, this](Result result) {
    if (result != Result::kDone) {
      return retry(result == Result::kNoAnswer ? election_->problem() : problem_);
    }
    // It may live on, cut off from etcd, with nodes that have no reason to look there.
    if (!recorded.address.empty() && recorded.address != address) {
      rival_address_ = recorded.address;
    }
    host({.term = election_->term(),
          .address = address,
          .predecessor_gone = known_.dead && known_.address == recorded.address,
          .may_yield = node_.job().attempts == 0 || node_.job().attempts != yielded_in_,
          .recorded = recorded});
  };
  election_->stand(address, in_this_round(on_result));
}

void CoordinatorLink::host(Coordinator::Setup setup) {
  lose_coordinator(Loss::kReplaced, /*in_doubt=*/true);
  drop(current_);
  drop(replaced_);
  next_step(Step::kAnswer, kNever);
  next_announcement_ = 0;
  setup.id = fmt::format("{}{:x}", node_.id(), round_);
  setup.host_node = node_.id();
  setup.endings = read_endings(endings_);
  host_ = std::make_unique<CoordinatorHost>(out_, std::move(setup), election_ ? &*election_ : nullptr,
                                            setup_.once);
  node_.take_messages();
  host_->coordinator().receive(node_.id(), node_.join(), out_.now);
}

void CoordinatorLink::dial(const std::string& address) {
  drop(dialled_);
  dialled_ = {++last_connection_, address};
  out_.add(Dial{dialled_.id, address});
  next_step(Step::kAnswer, kNever);
}

}  // namespace dtrain::rendezvous
