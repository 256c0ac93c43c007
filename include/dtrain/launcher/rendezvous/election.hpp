#pragma once

#include <deque>
#include <functional>
#include <string>

#include "dtrain/launcher/rendezvous/actions.hpp"

namespace dtrain::rendezvous {

/// A launcher's dealings with its job's three keys in etcd:
///
///   coordinator  the lock: its holder's address and a nonce, under a short lease
///   ledger       the JobState, stored before each attempt starts
///   ended        the latest Endings
///
/// Every write is conditional on what was last read, so one that arrives late, or twice, changes nothing. It
/// has no socket or clock: it adds EtcdCalls to the outbox, and callbacks run as the replies are passed in.
class Election {
 public:
  /// The keys as last read.
  struct View {
    std::string lock;
    std::string ledger;
    std::string ended;
    std::string own_host;

    std::string holder() const { return lock.substr(0, lock.find(' ')); }
  };
  enum class Result { kDone, kOvertaken, kNoAnswer };
  using Callback = std::function<void(Result)>;

  /// `nonce` tells this launcher from any other that has had its address.
  Election(Outbox& out, std::string nonce, double lease_seconds);

  void on_reply(const EtcdReply& reply);
  /// Keeps the lock, if it is held.
  void advance();

  void look(const Callback& done);
  /// Takes the lock from whoever had it at the last look, unless any key has changed since.
  void stand(const std::string& address, const Callback& done);
  /// Only if the lock is still held, and no launch has ended since it was taken.
  void store(const JobState& state, const Callback& done);
  /// Records a launch's end and erases its ledger, unless a later coordinator has stored one. Needs no lock.
  void end(const Ending& ending, const Callback& done);
  /// Gives up the lock, if it is held.
  void resign(const std::function<void()>& done = [] {});

  const View& view() const { return view_; }
  const std::string& problem() const { return problem_; }
  bool names_us() const { return view_.lock.ends_with(" " + nonce_); }
  /// False once it is seen that another has had the lock, or has ended the launch.
  bool holds_lock() const { return holding_; }
  int64_t term() const { return term_; }
  /// The lock was ours when this was, and its lease runs for lease_seconds() from then.
  double confirmed_at() const { return confirmed_at_; }
  double lease_seconds() const { return lease_seconds_; }

 private:
  void call(EtcdCall call, const Callback& done, std::function<void(const EtcdReply&)> then);
  /// Reads all three keys, after making the writes under a new lease if the conditions hold.
  void write(EtcdCall::Values conditions, EtcdCall::Values writes, double lease_seconds, const Callback& done,
             const std::function<void(const EtcdReply&)>& then);
  void take_lock(const Callback& done);
  void renew(const Callback& done);
  bool unchanged_since_election() const;

  Outbox& out_;
  std::string nonce_;
  double lease_seconds_;
  std::deque<std::function<void(const EtcdReply&)>> awaited_;
  View view_;
  std::string problem_;

  bool holding_ = false;
  int candidacies_ = 0;
  std::string candidacy_;  ///< The lock's value when it is ours.
  View at_election_;
  int64_t term_ = 0;
  std::string lock_lease_;
  std::string ledger_lease_;
  double confirmed_at_ = -kNever;
  double next_renewal_ = kNever;
  double next_ledger_renewal_ = kNever;
  bool in_outage_ = false;
};

}  // namespace dtrain::rendezvous
