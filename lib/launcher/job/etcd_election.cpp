#include "etcd_election.hpp"

#include <cmath>

#include "dtrain/common/error.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/launcher/os/host.hpp"

namespace dtrain::job {
namespace {

using nlohmann::json;

/// The value in a reply to a range request; empty if the key is absent.
std::string value_in(const json& range) {
  return EtcdClient::unpack(range.value(json::json_pointer("/kvs/0/value"), ""));
}

std::string key_for(const Settings& settings, std::string_view name) {
  return EtcdClient::pack(fmt::format("{}/{}/{}", settings.etcd_prefix, settings.rules.job_id, name));
}

}  // namespace

EtcdElection::EtcdElection(const Settings& settings)
    : client_(settings.endpoints),
      seat_key_(key_for(settings, "coordinator")),
      ledger_key_(key_for(settings, "ledger")),
      advertised_host_(settings.local_address),
      lease_seconds_(settings.etcd_lease_seconds),
      // The ledger outlives its coordinator by as long as the other nodes would wait for a new one.
      ledger_seconds_(settings.rules.join_timeout + settings.etcd_lease_seconds) {}

EtcdElection::Result EtcdElection::stand(uint16_t port, bool holder_is_dead) {
  const std::string seen = value_in(client_.call("/v3/kv/range", {{"key", seat_key_}}));
  // Finding our own candidacy means that the reply to an earlier try was lost.
  const bool vacant = seen.empty() || seen == candidacy_ || (holder_is_dead && seen == holder_);
  holder_ = seen;
  if (vacant) {
    const os::Endpoint own{advertised_host_.empty() ? client_.own_address() : advertised_host_, port};
    candidacy_ = fmt::format("{} {}", own.text(), random_hex(8));
    holder_ = take_seat_if(seen.empty() ? seat_is_empty() : seat_is(seen));
  }
  if (holder_ != candidacy_) {
    const auto coordinator = os::parse_endpoint(holder_.substr(0, holder_.find(' ')), std::nullopt);
    if (!coordinator) throw Error("etcd names no coordinator for this job yet");
    return {.coordinator = *coordinator};
  }
  const std::string ledger = value_in(client_.call("/v3/kv/range", {{"key", ledger_key_}}));
  return {.won = true,
          .past = ledger.empty() ? rendezvous::Past() : json::parse(ledger).get<rendezvous::Past>()};
}

bool EtcdElection::renew() {
  if (!ledger_lease_.empty() && !refresh_lease(ledger_lease_)) ledger_lease_.clear();
  holder_ = refresh_lease(seat_lease_) ? value_in(client_.call("/v3/kv/range", {{"key", seat_key_}})) : "";
  if (holder_.empty()) holder_ = take_seat_if(seat_is_empty());
  return holder_ == candidacy_;
}

bool EtcdElection::commit(const rendezvous::Past& past) {
  if (ledger_lease_.empty()) ledger_lease_ = grant_lease(ledger_seconds_);
  const json put{
      {"key", ledger_key_}, {"value", EtcdClient::pack(json(past).dump())}, {"lease", ledger_lease_}};
  const json request{{"compare", json::array({seat_is(candidacy_)})},
                     {"success", json::array({{{"request_put", put}}})}};
  return client_.call("/v3/kv/txn", request).value("succeeded", false);
}

void EtcdElection::resign(bool job_over) {
  json deletions = json::array({{{"request_delete_range", {{"key", seat_key_}}}}});
  if (job_over) deletions.push_back({{"request_delete_range", {{"key", ledger_key_}}}});
  client_.call("/v3/kv/txn", {{"compare", json::array({seat_is(candidacy_)})}, {"success", deletions}});
}

std::string EtcdElection::take_seat_if(const json& condition) {
  seat_lease_ = grant_lease(lease_seconds_);
  const json put{{"key", seat_key_}, {"value", EtcdClient::pack(candidacy_)}, {"lease", seat_lease_}};
  const json reply =
      client_.call("/v3/kv/txn", {{"compare", json::array({condition})},
                                  {"success", json::array({{{"request_put", put}}})},
                                  {"failure", json::array({{{"request_range", {{"key", seat_key_}}}}})}});
  return reply.value("succeeded", false) ? candidacy_
                                         : value_in(reply.at("responses").at(0).at("response_range"));
}

json EtcdElection::seat_is(const std::string& holder) const {
  return {{"key", seat_key_}, {"target", "VALUE"}, {"result", "EQUAL"}, {"value", EtcdClient::pack(holder)}};
}

json EtcdElection::seat_is_empty() const {
  return {{"key", seat_key_}, {"target", "CREATE"}, {"result", "EQUAL"}, {"create_revision", "0"}};
}

std::string EtcdElection::grant_lease(double seconds) {
  return client_.call("/v3/lease/grant", {{"TTL", std::llround(std::ceil(seconds))}}).at("ID");
}

bool EtcdElection::refresh_lease(const std::string& lease) {
  return client_.call("/v3/lease/keepalive", {{"ID", lease}}).at("result").contains("TTL");
}

}  // namespace dtrain::job
