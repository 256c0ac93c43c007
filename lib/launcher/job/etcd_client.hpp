#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "dtrain/common/json.hpp"
#include "dtrain/launcher/os/endpoint.hpp"
#include "dtrain/launcher/rendezvous/actions.hpp"

namespace dtrain::job {

/// Calls etcd's v3 JSON gateway.
class EtcdClient {
 public:
  /// `prefix` goes before each key.
  EtcdClient(std::vector<os::Endpoint> endpoints, std::string prefix)
      : endpoints_(std::move(endpoints)), prefix_(std::move(prefix)) {}

  /// Blocks, for a bounded time.
  rendezvous::EtcdReply make(const rendezvous::EtcdCall& call);

 private:
  rendezvous::EtcdReply transact(const rendezvous::EtcdCall& call);
  /// Tries each endpoint, starting with the last that answered. Throws Error if none does.
  nlohmann::json post(std::string_view path, const nlohmann::json& request);
  nlohmann::json post_to(const os::Endpoint& endpoint, std::string_view path, const std::string& body);

  std::vector<os::Endpoint> endpoints_;
  std::string prefix_;
  std::string own_address_;  ///< From which this host last reached etcd.
};

}  // namespace dtrain::job
