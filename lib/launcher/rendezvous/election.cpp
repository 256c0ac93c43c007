#include "dtrain/launcher/rendezvous/election.hpp"

#include <fmt/format.h>

namespace dtrain::rendezvous {
namespace {

constexpr const char* kSeat = "coordinator";
constexpr const char* kLedger = "ledger";
constexpr const char* kEnded = "ended";
/// The ledger and the endings outlast any outage that a job survives, and then leave etcd by themselves.
constexpr double kRecordSeconds = 86400;
constexpr double kLedgerRenewalSeconds = 3600;
constexpr int kRenewalsPerLease = 4;

}  // namespace

Election::Election(Outbox& out, std::string nonce, double lease_seconds)
    : out_(out), nonce_(std::move(nonce)), lease_seconds_(lease_seconds) {}

void Election::call(EtcdCall call, const Callback& done, std::function<void(const EtcdReply&)> then) {
  if (call.kind == EtcdCall::Kind::kTransaction) call.reads = {kSeat, kLedger, kEnded};
  out_.add(std::move(call));
  awaited_.emplace_back([this, done, then = std::move(then)](const EtcdReply& reply) {
    problem_ = reply.problem;
    if (!problem_.empty()) return done(Result::kNoAnswer);
    if (reply.values.size() == 3) view_ = {reply.values[0], reply.values[1], reply.values[2], reply.own_host};
    then(reply);
  });
}

void Election::on_reply(const EtcdReply& reply) {
  const auto handler = std::move(awaited_.front());
  awaited_.pop_front();
  handler(reply);
}

void Election::write(EtcdCall::Values conditions, EtcdCall::Values writes, double lease_seconds,
                     const Callback& done, const std::function<void(const EtcdReply&)>& then) {
  EtcdCall transaction{.conditions = std::move(conditions), .writes = std::move(writes)};
  call({.kind = EtcdCall::Kind::kGrant, .seconds = lease_seconds}, done,
       [=, this](const EtcdReply& granted) mutable {
         transaction.lease = granted.lease;
         call(std::move(transaction), done, [then, lease = granted.lease](EtcdReply reply) {
           reply.lease = lease;
           then(reply);
         });
       });
}

void Election::look(const Callback& done) {
  call({}, done, [done](const EtcdReply&) { done(Result::kDone); });
}

void Election::stand(const std::string& address, const Callback& done) {
  // New for each term, so that a resignation which arrives late cannot end a later one.
  candidacy_ = fmt::format("{} {} {}", address, ++candidacies_, nonce_);
  term_ = 0;
  at_election_ = view_;
  take_lock(done);
}

void Election::take_lock(const Callback& done) {
  write({{kSeat, view_.lock}, {kLedger, view_.ledger}, {kEnded, view_.ended}}, {{kSeat, candidacy_}},
        lease_seconds_, done, [this, done, asked = out_.now, candidacy = candidacy_](const EtcdReply& reply) {
          // It may have resigned meanwhile. The lock's lease then simply runs out.
          if (!reply.succeeded || candidacy != candidacy_) return done(Result::kOvertaken);
          if (!std::exchange(holding_, true)) next_renewal_ = out_.now + lease_seconds_ / kRenewalsPerLease;
          if (term_ == 0) term_ = reply.revision;
          lock_lease_ = reply.lease;
          confirmed_at_ = asked;
          done(Result::kDone);
        });
}

void Election::advance() {
  if (!holding_) return;
  if (out_.reached(next_ledger_renewal_)) {
    next_ledger_renewal_ = out_.now + kLedgerRenewalSeconds;
    call(
        {.kind = EtcdCall::Kind::kKeepAlive, .lease = ledger_lease_}, [](Result) {}, [](const EtcdReply&) {});
  }
  if (!out_.reached(next_renewal_)) return;
  next_renewal_ = kNever;
  renew([this, candidacy = candidacy_](Result result) {
    if (candidacy != candidacy_) return;
    next_renewal_ = out_.now + lease_seconds_ / kRenewalsPerLease;
    if (result == Result::kOvertaken) holding_ = false;
    if (std::exchange(in_outage_, result == Result::kNoAnswer) == in_outage_) return;
    out_.say(in_outage_ ? Say::Level::kWarning : Say::Level::kInfo,
             in_outage_ ? problem_ + ". The workers keep running, but this node can start no attempt."
                        : "etcd is back");
  });
}

void Election::renew(const Callback& done) {
  const double asked = out_.now;
  call({.kind = EtcdCall::Kind::kKeepAlive, .lease = lock_lease_}, done, [=, this](const EtcdReply& lease) {
    call({}, done, [=, this, alive = lease.succeeded](const EtcdReply&) {
      const bool vacant_or_ours = view_.lock.empty() || view_.lock == candidacy_;
      if (!holding_ || !vacant_or_ours || !unchanged_since_election()) return done(Result::kOvertaken);
      // The lease ran out while etcd was away. That costs nothing if no other coordinator has acted since.
      if (!alive || view_.lock.empty()) return take_lock(done);
      confirmed_at_ = asked;
      done(Result::kDone);
    });
  });
}

/// Another coordinator leaves a ledger if it started an attempt, and an ending if it went on to erase that.
bool Election::unchanged_since_election() const {
  const bool ledger_is_ours =
      view_.ledger.empty() || view_.ledger == at_election_.ledger || read_state(view_.ledger).term == term_;
  return ledger_is_ours && (view_.ended.empty() || view_.ended == at_election_.ended);
}

void Election::store(const JobState& state, const Callback& done) {
  if (!holding_ || !unchanged_since_election()) return done(Result::kOvertaken);
  write({{kSeat, candidacy_}, {kLedger, view_.ledger}, {kEnded, view_.ended}},
        {{kLedger, write_state(state)}}, kRecordSeconds, done, [this, done](const EtcdReply& reply) {
          if (!reply.succeeded) return done(Result::kOvertaken);
          ledger_lease_ = reply.lease;
          next_ledger_renewal_ = out_.now + kLedgerRenewalSeconds;
          done(Result::kDone);
        });
}

void Election::end(const Ending& ending, const Callback& done) {
  call({}, done, [=, this](const EtcdReply&) {
    const std::vector<Ending> endings = read_endings(view_.ended);
    if (const Ending* known = find_ending(endings, ending.launch)) {
      return done(known->term == ending.term ? Result::kDone : Result::kOvertaken);
    }
    if (read_state(view_.ledger).term > ending.term) return done(Result::kOvertaken);
    write({{kLedger, view_.ledger}, {kEnded, view_.ended}},
          {{kLedger, ""}, {kEnded, add_ending(view_.ended, ending)}}, kRecordSeconds, done,
          [=, this](const EtcdReply& reply) { reply.succeeded ? done(Result::kDone) : end(ending, done); });
  });
}

void Election::resign(const std::function<void()>& done) {
  const std::string candidacy = std::exchange(candidacy_, {});
  next_ledger_renewal_ = kNever;
  in_outage_ = false;
  if (!std::exchange(holding_, false)) return done();
  call(
      {.conditions = {{kSeat, candidacy}}, .writes = {{kSeat, ""}}}, [done](Result) { done(); },
      [done](const EtcdReply&) { done(); });
}

}  // namespace dtrain::rendezvous
