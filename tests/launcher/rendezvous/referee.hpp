#pragma once

#include <map>
#include <optional>
#include <string>

#include "simulation.hpp"
#include "world.hpp"

namespace dtrain::rendezvous {

/// Holds the protocol's rules, from what the processes do and from which faults they were given.
class Referee {
 public:
  struct Broken {
    std::string rule;
  };

  explicit Referee(Tally& tally) : tally_(tally) {}
  World::Observer observer();
  void watch(World& world) { world_ = &world; }

  /// Processes of one edition were given the same command line.
  void on_launch(const Process& process, int edition);
  /// A partition or a suspension begins, with 1, or ends, with -1.
  void on_hiding(int change);
  void on_signal(const Process& process);
  void on_kill(Process& process);
  /// One of its workers has failed by a fault of its own.
  void on_failure(const Process& process);
  /// Call before any fault.
  void on_fault();

  /// Call every so often.
  void check_overlaps();
  void check_end();

  /// The processes whose workers were started for the same attempt as this one's.
  std::vector<Process*> peers_of(const Process& process) const;
  /// A machine that will never reach etcd again.
  std::optional<int> cut_from_etcd;

 private:
  struct Attempt {
    Start start;
    double started = 0;
    const Process* coordinator = nullptr;
    std::vector<Process*> members;
    double failed_at = kNever;  ///< When it had a first cause that no other fault could cloud.
  };
  struct Launcher {
    int edition = 0;
    std::optional<int> host_edition;  ///< That of the first coordinator's node to welcome it.
    std::string launch;
    Attempt* attempt = nullptr;
    double signalled_at = kNever;
    double overlapping_since = kNever;
  };
  struct Launch {
    bool mixed = false;  ///< Its first nodes differed.
    bool forked = false;
    bool lost_its_heir = false;
    bool lost_its_record = false;
    std::optional<Ending> ending;
    double ended_at = kNever;
  };

  void on_action(Process& process, const NodeAction& action, const std::vector<Action>& batch);
  void note_loss_of_coordinator();
  void on_decided(Process& process);
  void on_start(Process& process, const Start& start);
  void check_members(const Attempt& attempt, const Process& process, const Start& start);
  void check_not_superseded(const Process& process, const std::string& verb_phrase);
  void on_record(const Process& process, const report::Attempt& record);
  void on_exit(const Process& process, const Verdict& verdict);
  static const Process* coordinator_of(const Process& process);
  bool hidden_within(double seconds) const { return hidings_ > 0 || world_->now - last_hiding_ < seconds; }
  void require(bool holds, int rule, const Process& process, const std::string& complaint) const;

  Tally& tally_;
  World* world_ = nullptr;
  std::map<const Process*, Launcher> launchers_;
  std::map<std::string, Launch> launches_;
  std::list<Attempt> attempts_;
  int hidings_ = 0;
  double last_hiding_ = -kNever;
  double last_fault_ = -kNever;
  double fault_before_ = -kNever;
  double last_departure_ = -kNever;
};

}  // namespace dtrain::rendezvous
