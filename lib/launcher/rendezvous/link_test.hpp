#pragma once

#include <map>
#include <string>
#include <vector>

#include "dtrain/launcher/rendezvous/coordinator_outbox.hpp"

namespace dtrain::rendezvous {

/// Finds the nodes that still reach the coordinator but not the other nodes. Each opens a free port, as Gloo
/// and NCCL do, and tries those of up to four others, so the work is linear in nodes.
class LinkTest {
 public:
  struct Subject {
    NodeId node;
    std::string host;
  };
  /// Where the links alone cannot say which end is at fault, the node that is listed later is blamed.
  LinkTest(CoordinatorOutbox& out, const std::vector<Subject>& subjects);

  void receive(const NodeId& from, const PortOpen& port);
  void receive(const NodeId& from, const LinksTested& result);
  /// Returns true once all have answered or had their time.
  bool advance();

  struct Findings {
    /// Nodes without which no broken link is left, each with what it cannot do.
    std::map<NodeId, std::string> cut_off;
    std::string remark;  ///< If no node is named.
  };
  Findings findings() const;

 private:
  struct Entry {
    Subject subject;
    std::string address;
    std::vector<size_t> targets;
    std::vector<bool> reached;
    bool answered = false;
  };
  Entry* awaited(const NodeId& node);
  void send_targets();

  CoordinatorOutbox& out_;
  std::vector<Entry> entries_;
  std::map<NodeId, size_t> index_;
  bool testing_ = false;
  size_t answers_ = 0;
  double deadline_;
};

}  // namespace dtrain::rendezvous
