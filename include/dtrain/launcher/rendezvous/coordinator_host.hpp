#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/launcher/rendezvous/coordinator.hpp"
#include "dtrain/launcher/rendezvous/election.hpp"

namespace dtrain::rendezvous {

/// A stalled disk keeps an ending from late nodes, and not a launcher from exiting.
inline constexpr double kWriteSeconds = 3;

/// Runs a coordinator in this process: has its decisions recorded, delivers them, and ends its term.
///
/// - With etcd, an attempt starts, and the job's end is told, only after etcd has it. A coordinator that
///   cannot reach etcd when it needs to steps down, so that one which can is elected.
/// - It stays after its last word until every node that it hears has gone, or could no longer take over.
class CoordinatorHost {
 public:
  /// `election` is null without etcd. Both it and `out` must outlive this object.
  /// `records_all` records the end of a job of one node too.
  CoordinatorHost(Outbox& out, Coordinator::Setup setup, Election* election, bool records_all);

  Coordinator& coordinator() { return *coordinator_; }
  int64_t term() const { return term_; }
  /// Adds deliveries for other nodes to the outbox, and returns those for this process's own.
  std::vector<Down> advance();
  void on_ending_written() { writing_ = false; }

  /// Until when the node in this process may take it that no other coordinator has started an attempt.
  double lease_until() const { return lease_until_; }
  /// It has nothing more to say or to wait for.
  bool done() const { return done_; }
  bool job_is_over() const { return coordinator_->finished() || coordinator_->deserted(); }
  /// For `dtrain store`, once the job is over: replaces its coordinator with one that remembers how it ended.
  void serve_next_job(std::string id);

 private:
  void keep_authority();
  void store_proposal();
  void record(const Ending& ending);
  bool may_deliver();
  void deliver(Delivery delivery, std::vector<Down>& own);

  Outbox& out_;
  NodeId own_node_;
  int64_t term_;
  Election* election_;
  bool records_all_;
  std::unique_ptr<Coordinator> coordinator_;
  std::shared_ptr<char> lifetime_ = std::make_shared<char>();

  double lease_until_ = kNever;
  double last_turn_ = kNever;
  double woke_at_ = -kNever;  ///< When this process last found that it had been suspended.
  double proposed_at_ = kNever;
  double next_call_ = 0;  ///< kNever while etcd has one to answer.
  std::optional<Ending> ending_;
  double ended_at_ = kNever;
  std::optional<Election::Result> recorded_;
  bool writing_ = false;
  std::vector<Delivery> held_;
  std::optional<int> store_attempt_;
  double last_word_ = kNever;
  bool done_ = false;
};

}  // namespace dtrain::rendezvous
