#include "dtrain/launcher/rendezvous/coordinator_host.hpp"

namespace dtrain::rendezvous {
namespace {

using Result = Election::Result;

constexpr double kRetrySeconds = 0.25;
/// A host that holds etcd's lock asks for a turn this often. If two are missed, it has been suspended.
constexpr double kTurnSeconds = 1;

}  // namespace

CoordinatorHost::CoordinatorHost(Outbox& out, Coordinator::Setup setup, Election* election, bool records_all)
    : out_(out),
      own_node_(setup.host_node),
      term_(setup.term),
      election_(election),
      records_all_(records_all),
      coordinator_(std::make_unique<Coordinator>(std::move(setup), out.now)) {}

void CoordinatorHost::serve_next_job(std::string id) {
  std::vector<Ending> endings = coordinator_->endings();
  keep_latest(endings);
  coordinator_ = std::make_unique<Coordinator>(
      Coordinator::Setup{.id = std::move(id), .endings = std::move(endings)}, out_.now);
  ending_.reset();
  store_attempt_.reset();
  last_word_ = kNever;
}

std::vector<Down> CoordinatorHost::advance() {
  if (election_ != nullptr && !coordinator_->finished()) keep_authority();
  const bool was_finished = coordinator_->finished();
  for (Delivery& delivery : coordinator_->advance(out_.now)) {
    const auto* ending = std::get_if<Ending>(&delivery.message);
    if (ending != nullptr && !was_finished && coordinator_->finished() &&
        *ending == coordinator_->endings().back()) {
      record(*ending);
    }
    held_.push_back(std::move(delivery));
  }
  out_.reached(coordinator_->deadline());
  if (election_ != nullptr && !coordinator_->finished()) store_proposal();

  std::vector<Down> own;
  if (!may_deliver()) return own;
  for (Delivery& delivery : std::exchange(held_, {})) deliver(std::move(delivery), own);
  if (!coordinator_->finished()) return own;
  last_word_ = std::min(last_word_, out_.now);
  // A node that has not heard the last word by then has lost its lease, and with it the right to take over.
  const bool heard =
      coordinator_->peers_heard() == 0 || out_.reached(last_word_ + coordinator_->rules().silence);
  done_ = heard && (!writing_ || out_.reached(last_word_ + kWriteSeconds));
  return own;
}

void CoordinatorHost::keep_authority() {
  if (!election_->holds_lock()) {
    out_.say(Say::Level::kWarning, "this launcher has lost the coordinator's lock");
    return coordinator_->step_down("", out_.now);
  }
  const double lease = election_->lease_seconds();
  const double lock_until = election_->confirmed_at() + lease;
  if (out_.now - std::exchange(last_turn_, out_.now) > 2 * kTurnSeconds) woke_at_ = out_.now;
  out_.reached(out_.now + kTurnSeconds);

  // Once the lock's lease has run out, a node that has lost touch can elect another coordinator. While every
  // node is heard, none has reason to, and an outage of etcd changes nothing. After a suspension it takes the
  // silence limit to find out which is the case.
  const Rules& rules = coordinator_->rules();
  const bool all_heard =
      out_.now > coordinator_->last_silence() + rules.join_timeout && out_.now > woke_at_ + 2 * rules.silence;
  const bool lapsed = out_.reached(lock_until);
  coordinator_->set_in_doubt(lapsed && !all_heard);
  lease_until_ = all_heard ? std::max(lock_until, out_.now + 2 * kTurnSeconds) : lock_until;

  const bool contested = lapsed && coordinator_->last_loss() >= election_->confirmed_at();
  if (contested || out_.reached(proposed_at_ + lease)) {
    out_.say(Say::Level::kWarning,
             "cannot reach etcd; giving up the coordinator's lock, and stopping the workers");
    coordinator_->step_down("", out_.now);
  }
}

void CoordinatorHost::store_proposal() {
  if (!coordinator_->proposal()) {
    proposed_at_ = kNever;
    return;
  }
  proposed_at_ = std::min(proposed_at_, out_.now);
  out_.reached(proposed_at_ + election_->lease_seconds());
  if (!out_.reached(next_call_)) return;
  next_call_ = kNever;
  const JobState proposal = *coordinator_->proposal();
  election_->store(proposal, [this, alive = std::weak_ptr(lifetime_), proposal](Result result) {
    if (alive.expired()) return;
    // If another has the lock, the next renewal finds that out.
    next_call_ = out_.now + (result == Result::kDone ? 0 : kRetrySeconds);
    out_.reached(next_call_);
    // The answer may have waited while this process was suspended.
    const bool fresh = out_.now < election_->confirmed_at() + election_->lease_seconds();
    if (result == Result::kDone && fresh) coordinator_->permit(proposal);
  });
}

void CoordinatorHost::record(const Ending& ending) {
  // Only a launch that has run, on several nodes, can have a node that misses its end.
  if (ending.attempts == 0 ||
      (election_ == nullptr && coordinator_->rules().max_nodes == 1 && !records_all_)) {
    return;
  }
  ending_ = ending;
  ended_at_ = out_.now;
  next_call_ = 0;
  if (election_ != nullptr) return;
  writing_ = true;
  out_.add(WriteEnding{ending});
}

/// Holds back the end of the job, and the report of its last attempt, until etcd has it or has had its time.
bool CoordinatorHost::may_deliver() {
  if (election_ == nullptr || !ending_) return true;
  if (!recorded_ && out_.reached(ended_at_ + election_->lease_seconds())) recorded_ = Result::kNoAnswer;
  if (recorded_ || !out_.reached(next_call_)) return recorded_.has_value();
  next_call_ = kNever;
  election_->end(*ending_, [this, alive = std::weak_ptr(lifetime_)](Result result) {
    if (alive.expired() || recorded_) return;
    next_call_ = out_.now + kRetrySeconds;
    if (result != Result::kNoAnswer) recorded_ = result;
  });
  return false;
}

void CoordinatorHost::deliver(Delivery delivery, std::vector<Down>& own) {
  if (const auto* start = std::get_if<Start>(&delivery.message);
      start != nullptr && std::exchange(store_attempt_, start->attempt) != start->attempt) {
    out_.add(ResetStore{});
  }
  if (auto* ending = std::get_if<Ending>(&delivery.message); ending != nullptr && recorded_) {
    ending->recorded = recorded_ == Result::kDone;
    // The job has gone on under another coordinator, and it is that one's to end.
    if (recorded_ == Result::kOvertaken) delivery.message = Handover{};
  }
  if (std::erase(delivery.to, own_node_) > 0) own.push_back(delivery.message);
  if (!delivery.to.empty()) out_.add(std::move(delivery));
}

}  // namespace dtrain::rendezvous
