#include <cmath>
#include <limits>

#include <boost/uuid/random_generator.hpp>
#include <boost/uuid/uuid_io.hpp>

#include "dtrain/common/text.hpp"
#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/rendezvous/rules.hpp"

namespace dtrain::options {
namespace {

using job::Backend;

constexpr uint16_t kStaticPort = 29500;
constexpr uint16_t kDynamicPort = 29400;
constexpr uint16_t kEtcdPort = 2379;
/// Enough for a wrapper in the task to start its launcher again.
constexpr double kStepReplacementSeconds = 10;

/// A version 4 UUID, which is what torchrun names a job of one node.
std::string random_job_id() { return to_string(boost::uuids::random_generator()()); }

void read_node_counts(const CommandLine& line, rendezvous::Rules& rules) {
  const std::string text = line.text("nnodes", "1");
  const auto [lowest, highest] =
      split_once(text, ':').value_or(std::pair<std::string_view, std::string_view>(text, text));
  rules.min_nodes = parse_number<int>(lowest).value_or(0);
  rules.max_nodes = parse_number<int>(highest).value_or(0);
  if (rules.min_nodes < 1 || rules.min_nodes > rules.max_nodes || rules.max_nodes > rendezvous::kMaxNodes) {
    throw line.error("nnodes",
                     fmt::format("give N or MIN:MAX, with 1 <= MIN <= MAX <= {}", rendezvous::kMaxNodes));
  }
}

Backend read_backend(const CommandLine& line) {
  const std::string name = line.text("rdzv-backend", "static");
  if (name == "static") return Backend::kStatic;
  if (name == "c10d") return Backend::kDynamic;
  if (name == "etcd" || name == "etcd-v2") return Backend::kEtcd;
  throw line.error("rdzv-backend", "dtrain loads no Python plug-ins. Use static, c10d or etcd.");
}

std::vector<os::Endpoint> read_endpoints(const CommandLine& line, Backend backend) {
  const std::string text = line.text("rdzv-endpoint");
  if (backend == Backend::kStatic && text.empty()) {
    const auto port = static_cast<uint16_t>(line.integer("master-port", kStaticPort, 0, 65535));
    const auto endpoint = os::parse_endpoint(line.text("master-addr", "127.0.0.1"), port);
    if (!endpoint || endpoint->port != port) {
      throw line.error("master-addr", "give a host name or an address, with no port");
    }
    return {*endpoint};
  }
  std::optional<uint16_t> default_port;
  if (backend != Backend::kStatic) default_port = backend == Backend::kEtcd ? kEtcdPort : kDynamicPort;
  if (text.empty()) return {{"localhost", *default_port}};

  std::vector<os::Endpoint> endpoints;
  for (std::string_view entry :
       backend == Backend::kEtcd ? split(text, ',') : std::vector<std::string_view>{text}) {
    if (backend == Backend::kEtcd && entry.starts_with("http://")) entry.remove_prefix(7);
    const auto endpoint = os::parse_endpoint(entry, default_port);
    if (!endpoint) throw line.error("rdzv-endpoint", "give HOST:PORT, or [ADDRESS]:PORT for IPv6");
    endpoints.push_back(*endpoint);
  }
  return endpoints;
}

/// The value of --rdzv-conf. Each key is taken out as it is read.
class Conf {
 public:
  explicit Conf(const CommandLine& line) : line_(line) {
    const std::string text = line.text("rdzv-conf");
    for (const std::string_view entry : split(trim(text), ',')) {
      const auto parts = split_once(entry, '=');
      if (!parts || trim(parts->first).empty() || trim(parts->second).empty()) {
        throw error("give KEY=VALUE,KEY=VALUE");
      }
      values_[std::string(trim(parts->first))] = trim(parts->second);
    }
  }

  std::optional<std::string> take(const std::string& key) {
    auto entry = values_.extract(key);
    return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
  }

  std::optional<double> take_number(const std::string& key) {
    const auto text = take(key);
    if (!text) return std::nullopt;
    const double number = parse_number<double>(*text).value_or(-1);
    if (!std::isfinite(number) || number < 0) throw error(key + " must be a number, 0 or more");
    return number;
  }

  std::optional<bool> take_boolean(const std::string& key) {
    const auto text = take(key);
    if (!text) return std::nullopt;
    if (std::set<std::string>{"1", "true", "t", "yes", "y"}.contains(to_lower(*text))) return true;
    if (std::set<std::string>{"0", "false", "f", "no", "n"}.contains(to_lower(*text))) return false;
    throw error(key + " must be true or false");
  }

  void warn_of_rest() const {
    for (const auto& [key, value] : values_) log::warning("--rdzv-conf: {} has no effect in dtrain", key);
  }
  UsageError error(std::string_view complaint) const { return line_.error("rdzv-conf", complaint); }

 private:
  const CommandLine& line_;
  std::map<std::string, std::string> values_;
};

void read_conf(const CommandLine& line, job::Settings& job) {
  Conf conf(line);
  rendezvous::Rules& rules = job.rules;
  std::optional<double> timeout = conf.take_number("timeout");
  if (const auto own = conf.take_number("join_timeout")) timeout = own;
  rules.join_timeout = timeout.value_or(job.backend == Backend::kStatic ? 900 : 600);
  // Slurm starts no task in place of a dead one, and only a task of this step would find the job.
  const bool step_only = line.source("rdzv-id") == "SLURM_JOB_ID";
  rules.replacement_timeout = timeout.value_or(step_only ? kStepReplacementSeconds : rules.join_timeout);
  rules.last_call = conf.take_number("last_call_timeout").value_or(rules.last_call);
  const auto interval = conf.take_number("keep_alive_interval");
  const auto attempts = conf.take_number("keep_alive_max_attempt");
  if (interval || attempts) rules.silence = interval.value_or(5) * attempts.value_or(3);
  job.is_host = conf.take_boolean("is_host");
  job.once = conf.take_boolean("once").value_or(false);
  if (job.once && !line.has("rdzv-id")) throw conf.error("once needs an --rdzv-id that no other launch has");
  if (conf.take("store_type").value_or("tcp") != "tcp") throw conf.error("dtrain has only store_type=tcp");
  if (job.backend == Backend::kEtcd) {
    if (conf.take("protocol").value_or("http") != "http") {
      throw conf.error(
          "dtrain reaches etcd only by protocol=http. For TLS, point it at a local tunnel, such as socat's, "
          "and give --local-addr. docs/clusters.md has the command.");
    }
    job.etcd_prefix = conf.take("etcd_prefix").value_or("/dtrain");
    job.etcd_lease_seconds = std::max(2.0, conf.take_number("lease_ttl").value_or(job.etcd_lease_seconds));
  }
  conf.warn_of_rest();
}

}  // namespace

job::Settings read_job(const CommandLine& line, const os::Environment& environment) {
  job::Settings job{.local_address = line.text("local-addr"),
                    .token = os::lookup(environment, "DTRAIN_TOKEN").value_or(""),
                    .behind_service = environment.contains("KUBERNETES_SERVICE_HOST"),
                    .in_step = environment.contains("SLURM_STEP_NODELIST"),
                    .open_store = line.has("open-store")};
  rendezvous::Rules& rules = job.rules;
  read_node_counts(line, rules);
  rules.max_restarts = line.integer("max-restarts", 0, 0, std::numeric_limits<int>::max());
  rules.hang_warning = line.seconds("hang-warning", rules.hang_warning);
  rules.hang_timeout = line.seconds("hang-timeout", rules.hang_timeout);
  rules.stall_timeout = line.seconds("stall-timeout", rules.stall_timeout);
  rules.max_backoff = line.seconds("restart-backoff", rules.max_backoff);
  rules.job_id = line.text("rdzv-id", "none");
  if (line.has("node-rank")) job.node_rank = line.integer("node-rank", 0, 0, rendezvous::kMaxNodes);

  const bool standalone = line.has("standalone");
  if (standalone && rules.min_nodes > 1) {
    throw line.error("nnodes", "--standalone is for one node. Drop one of the two.");
  }
  job.backend = standalone ? Backend::kStatic : read_backend(line);
  const bool names_port = line.has("master-port") || !line.text("rdzv-endpoint").empty();
  if (standalone || (job.backend == Backend::kStatic && rules.max_nodes == 1 && !names_port)) {
    const auto named = os::parse_endpoint(line.text("local-addr", line.text("master-addr", "127.0.0.1")), 0);
    if (!named) {
      throw line.error(line.has("local-addr") ? "local-addr" : "master-addr",
                       "give a host name or an address");
    }
    job.endpoints = {{named->host, 0}};
    job.node_rank = 0;
    rules.max_nodes = 1;
    rules.job_id = random_job_id();
  } else {
    job.endpoints = read_endpoints(line, job.backend);
  }
  if (job.backend == Backend::kStatic) {
    if (rules.min_nodes < rules.max_nodes) {
      log::warning("--nnodes {}: the static backend waits for all {}. A range needs --rdzv-backend c10d.",
                   line.text("nnodes"), rules.max_nodes);
    }
    rules.fixed_ranks = true;
    rules.min_nodes = rules.max_nodes;
    job.node_rank = job.node_rank.value_or(0);
    if (*job.node_rank >= rules.max_nodes) {
      throw line.error("node-rank", fmt::format("it must be below --nnodes, which is {}", rules.max_nodes));
    }
  }
  if (job.endpoints.front().port == 0 && rules.min_nodes > 1) {
    throw UsageError("port 0 picks a free port, which other nodes cannot know. Name a port.");
  }
  if (rules.job_id.empty() && rules.max_nodes == 1) rules.job_id = random_job_id();
  read_conf(line, job);
  return job;
}

}  // namespace dtrain::options
