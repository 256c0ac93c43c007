#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/launcher/rendezvous/coordinator_host.hpp"
#include "dtrain/launcher/rendezvous/election.hpp"
#include "dtrain/launcher/rendezvous/node.hpp"

namespace dtrain::rendezvous {

enum class Backend {
  kStatic,   ///< Node rank 0 hosts the coordinator at the endpoint.
  kDynamic,  ///< Whichever launcher has the endpoint's address does, or `dtrain store`.
  kEtcd,     ///< The launchers elect one through etcd.
};

enum class Closure {
  kByPeer,        ///< Its process has gone, or has dropped the connection.
  kNoListener,    ///< The host is up, and nothing has the port.
  kBroken,        ///< The network failed, or a name did not resolve.
  kForeign,       ///< What listens there is not dtrain.
  kIncompatible,  ///< The ends differ in version or token.
};

/// A node's tie to its coordinator: finds it or hosts it, joins, and joins again after an outage. It has no
/// socket or clock.
///
/// A launcher that knows no launch may always host one. One that knows a launch hosts it only on evidence
/// that it has neither ended nor gone on elsewhere: etcd's ledger, or else having seen, within its lease, the
/// end of the coordinator that named it as successor.
class CoordinatorLink {
 public:
  struct Setup {
    Backend backend = Backend::kStatic;
    std::string endpoint;       ///< For messages: "gpu-01:29400".
    std::string local_address;  ///< What this node advertises in etcd, if the user said.
    double etcd_lease_seconds = 5;
    std::string endings;  ///< Without etcd, the record as it was when this launcher started.
    /// The job's id is used for one launch, whose end also binds launchers that are started later.
    bool once = false;
  };
  /// The answer to Listen.
  struct Listening {
    uint16_t port = 0;  ///< 0 if it is taken, or the endpoint is another host's.
    bool at_endpoint = false;
    std::string mistake;  ///< In the settings, so that trying again is of no use.
  };

  CoordinatorLink(Outbox& out, Node& node, Setup setup);

  // Connections that it has dialled.

  void on_open(ConnectionId connection);
  void receive(ConnectionId connection, Down message);
  /// The coordinator has answered a heartbeat, or the handshake, that was sent at this time.
  void on_echo(ConnectionId connection, double sent);
  void on_silence(ConnectionId connection, bool silent);
  void on_closed(ConnectionId connection, Closure closure, const std::string& reason);

  // Nodes that have dialled this launcher.

  void receive_from(const NodeId& node, Up message);
  /// Null unless it hosts one, which is then to hear of nodes that fall silent or go.
  Coordinator* coordinator() { return host_ ? &host_->coordinator() : nullptr; }

  void on_listening(const Listening& listening);
  void on_etcd(const EtcdReply& reply) { election_->on_reply(reply); }
  void on_endings(std::string endings);
  void on_ending_written();

  /// Returns whether the node or the coordinator was told something, and so has more to decide.
  bool advance();
  /// Once the node is done: whether no other node depends on this process.
  bool closed() const { return state_ == State::kClosed; }
  /// The connection that the node's messages take; 0 if it hosts the coordinator, or has none.
  ConnectionId connection() const { return current_.id; }

 private:
  enum class State { kSearching, kConnected, kClosing, kClosed };
  /// What a round of the search is waiting for.
  enum class Step { kPause, kRecord, kPort, kAnswer };
  enum class Loss {
    kSudden,
    kAnnounced,
    kReplaced,  ///< This node has the next coordinator at hand, which decides whether the job goes on.
  };
  struct Connection {
    ConnectionId id = 0;
    std::string address;
    double echoed = -kNever;
    bool welcomed = false;
  };

  // coordinator_link.cpp
  void on_message(Down message);
  void on_handover(Handover handover);
  void come_up();
  void go_down();
  void on_coordinator_died(Loss loss);
  void lose_coordinator(Loss loss, bool in_doubt, std::optional<report::Cause> cause = {});
  void on_refused(const std::string& address, const std::string& reason);
  void stop_listening();
  void drop(Connection& connection);
  void fail(const std::string& reason, bool refused);
  bool exchange_messages();
  void announce();
  void check_successor();
  void close();
  std::string where(const std::string& address) const;

  // coordinator_link_search.cpp
  void search();
  void begin_round();
  bool apply_endings();
  void on_look(Election::Result result);
  void choose_place();
  std::string next_address() const;
  void listen(bool only_at_endpoint);
  void stand();
  void host(Coordinator::Setup setup);
  void dial(const std::string& address);
  void retry(const std::string& problem);
  void next_step(Step step, double seconds);
  Election::Callback in_this_round(std::function<void(Election::Result)> callback);

  Outbox& out_;
  Node& node_;
  Setup setup_;
  std::optional<Election> election_;
  std::unique_ptr<CoordinatorHost> host_;
  std::optional<Listening> listening_;
  std::string endings_;
  State state_ = State::kSearching;

  ConnectionId last_connection_ = 0;
  Connection current_;
  /// The one before, kept open until the coordinator has the new one: closing it would say "dead".
  Connection replaced_;
  Connection dialled_;

  /// The last coordinator to welcome this node.
  struct Known {
    std::string id;  ///< Empty once it is known to be gone.
    std::string address;
    std::string own_address;  ///< This node's, as that one sees it.
    bool own_process = false;
    std::string lock;
    double lease_until = -kNever;
    bool dead = false;  ///< So its lock in etcd may be taken, and its own node is not waited for.
  } known_;
  std::optional<std::string> referral_;  ///< Where a coordinator has said that the job is, or will be.
  double inherits_until_ = -kNever;

  Step step_ = Step::kPause;
  double step_deadline_ = 0;
  int round_ = 0;
  size_t tries_ = 0;
  bool reading_endings_ = false;
  std::string problem_;
  std::string stale_lock_;
  double down_since_;
  bool told_of_wait_ = false;
  bool was_up_ = false;

  std::optional<std::string> rival_address_;  ///< Where this coordinator announces itself.
  ConnectionId announcement_ = 0;
  double next_announcement_ = 0;
  std::string checked_successor_;  ///< The last successor's address that this coordinator has called.
  ConnectionId successor_check_ = 0;
  double stands_from_ = 0;  ///< After yielding the lock, it gives others time to take it.
  int yielded_in_ = 0;      ///< It does so once for each attempt, so that its wait for nodes has an end.
  double close_deadline_ = kNever;
  int closing_calls_ = 0;
};

}  // namespace dtrain::rendezvous
