// Hostfiles, host lists, Slurm's node lists and endpoints. No accepted host may pass for an option of ssh.

#include "dtrain/launcher/cluster/hosts.hpp"
#include "dtrain/launcher/cluster/schedulers.hpp"
#include "dtrain/launcher/os/endpoint.hpp"
#include "fuzz.hpp"

namespace {

template <typename Parse>
void accept_or_refuse(Parse parse) try {
  for (const dtrain::cluster::Host& host : parse()) {
    dtrain::testing::require(!host.name.empty() && !host.name.starts_with('-') && host.slots.value_or(1) > 0);
  }
} catch (const dtrain::UsageError&) {
  return;
}

}  // namespace

void dtrain::testing::fuzz(std::string_view text) {
  accept_or_refuse([&] { return cluster::parse_hostfile(text, "hosts"); });
  accept_or_refuse([&] { return cluster::parse_host_list(text); });
  accept_or_refuse([&] {
    cluster::slurm_nodes(text);
    return std::vector<cluster::Host>();
  });
  os::parse_endpoint(text, 1);
}
