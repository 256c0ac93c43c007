#pragma once

#include <map>
#include <string>

#include "dtrain/launcher/rendezvous/actions.hpp"

namespace dtrain::rendezvous {

/// etcd's keys, leases and transactions.
class FakeEtcd {
 public:
  EtcdReply apply(const EtcdCall& call, double now) {
    std::erase_if(leases_, [now](const auto& entry) { return entry.second.expiry <= now; });
    std::erase_if(keys_, [this](const auto& entry) { return !leases_.contains(entry.second.lease); });
    if (call.kind == EtcdCall::Kind::kGrant) {
      const std::string id = std::to_string(++granted_);
      leases_[id] = {call.seconds, now + call.seconds};
      return {.succeeded = true, .lease = id};
    }
    const auto lease = leases_.find(call.lease);
    if (call.kind == EtcdCall::Kind::kKeepAlive) {
      if (lease != leases_.end()) lease->second.expiry = now + lease->second.seconds;
      return {.succeeded = lease != leases_.end()};
    }
    EtcdReply reply{.succeeded = std::ranges::all_of(call.conditions, [this](const auto& condition) {
                      return value(condition.first) == condition.second;
                    })};
    if (reply.succeeded && !call.lease.empty() && lease == leases_.end()) {
      return {.problem = "lease not found"};
    }
    for (const auto& [key, text] : reply.succeeded ? call.writes : EtcdCall::Values()) {
      keys_[key] = {text, call.lease};
      ++revision_;
    }
    for (const std::string& key : call.reads) reply.values.push_back(value(key));
    reply.revision = revision_;
    return reply;
  }

  std::string value(const std::string& key) const { return keys_.contains(key) ? keys_.at(key).value : ""; }

 private:
  struct Lease {
    double seconds = 0;
    double expiry = 0;
  };
  struct Entry {
    std::string value;
    std::string lease;
  };
  std::map<std::string, Lease> leases_;
  std::map<std::string, Entry> keys_;
  int64_t revision_ = 1;
  int granted_ = 0;
};

}  // namespace dtrain::rendezvous
