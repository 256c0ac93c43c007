#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "dtrain/common/json.hpp"
#include "dtrain/launcher/os/endpoint.hpp"

namespace dtrain::job {

/// Calls etcd's v3 JSON gateway. Blocks, for a bounded time.
class EtcdClient {
 public:
  explicit EtcdClient(std::vector<os::Endpoint> endpoints) : endpoints_(std::move(endpoints)) {}

  /// Tries each endpoint, starting with the last that answered. Throws Error if none does.
  nlohmann::json call(std::string_view path, const nlohmann::json& request);

  /// The address from which this host last reached etcd.
  const std::string& own_address() const { return own_address_; }

  /// Keys and values travel in base64.
  static std::string pack(std::string_view bytes);
  static std::string unpack(const std::string& text);

 private:
  nlohmann::json call_one(const os::Endpoint& endpoint, std::string_view path, const std::string& body);

  std::vector<os::Endpoint> endpoints_;
  std::string own_address_;
};

}  // namespace dtrain::job
