#include "dtrain/engine/collectives/group.hpp"

#include <numeric>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "transport.hpp"

namespace dtrain::engine {
namespace {

c10::intrusive_ptr<c10d::Store> connect_store(const Placement& placement, std::chrono::milliseconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = placement.store_port;
  options.isServer = placement.hosts_store;
  options.waitWorkers = false;
  options.timeout = timeout;
  // torchrun keeps one store over restarts, with the addresses of dead workers in it.
  return c10::make_intrusive<c10d::PrefixStore>(
      fmt::format("dtrain/{}", placement.attempt),
      c10::make_intrusive<c10d::TCPStore>(placement.store_host, options));
}

channel::Collective describe(const Operation& operation, int64_t sequence) {
  constexpr std::array kNames = {"all_reduce", "reduce_scatter", "all_gather", "broadcast"};
  return {.group = "0",
          .name = kNames.at(static_cast<size_t>(operation.kind)),
          .sequence = sequence,
          .inputs = Tree(operation.input).describe(),
          .pending = true};
}

}  // namespace

ProcessGroupOptions ProcessGroupOptions::read(const Options& options, bool on_gpu) {
  const std::string backend = options.choice("backend", "auto", {"auto", "gloo", "nccl"});
  if (backend == "nccl" && !on_gpu) {
    options.refuse("backend", "nccl needs GPUs, and this job has none; use auto");
  }
  if (backend == "gloo" && on_gpu) {
    options.refuse("backend", "GPUs use nccl; for gloo, set train.device to cpu");
  }
  const double seconds = options.number("timeout_seconds", 600, {0.001, 1e7});
  return {backend, std::chrono::milliseconds(std::llround(seconds * 1000))};
}

std::vector<std::string> share(const Meeting& meeting, const std::string& topic, const std::string& word) {
  std::vector<std::string> keys;
  keys.reserve(meeting.members.size());
  for (const int member : meeting.members) keys.push_back(fmt::format("{}/{}", topic, member));
  return interruptibly(meeting.watch, [store = meeting.store, keys, index = meeting.index, word] {
    store->set(keys[index], word);
    std::vector<std::string> words;
    for (const auto& bytes : store->multiGet(keys)) words.emplace_back(bytes.begin(), bytes.end());
    return words;
  });
}

Group::Group(const Placement& placement, const ProcessGroupOptions& options, at::Device device, Watch& watch)
    : rank_(placement.rank), size_(placement.size), device_(device), watch_(watch) {
  if (size_ == 1) return;
  watch_.begin(std::nullopt);
  Meeting meeting{.store = interruptibly(watch, [=] { return connect_store(placement, options.timeout); }),
                  .members = std::vector<int>(size_),
                  .index = rank_,
                  .timeout = options.timeout,
                  .watch = watch};
  std::iota(meeting.members.begin(), meeting.members.end(), 0);
  if (device.is_cuda()) {
    transport_ = connect_nccl(meeting);
  } else {
    transport_ = options.backend == "gloo" ? connect_gloo(meeting) : connect_nodes(meeting, placement.node);
  }
  watch_.end();
}

Group::~Group() = default;

void Group::close() {
  if (transport_) transport_->close();
}

void Group::disconnect() { transport_.reset(); }

std::string Group::transport_name() const { return transport_ ? transport_->name() : ""; }

void Group::start(const Operation& operation) {
  if (!transport_) {
    if (!operation.output.is_same(operation.input)) operation.output.copy_(operation.input);
    return;
  }
  ++started_;
  if (!oldest_) oldest_ = describe(operation, started_);
  transport_->start(operation);
}

void Group::all_reduce(const Tensor& tensor) { start({Operation::Kind::kAllReduce, tensor, tensor}); }

void Group::reduce_scatter(const Tensor& part, const Tensor& whole) {
  start({Operation::Kind::kReduceScatter, part, whole});
}

void Group::all_gather(const Tensor& whole, const Tensor& part) {
  start({Operation::Kind::kAllGather, whole, part});
}

void Group::broadcast(const Tensor& tensor, int root) {
  start({Operation::Kind::kBroadcast, tensor, tensor, root});
}

void Group::wait() {
  if (!oldest_) return;
  watch_.begin(std::exchange(oldest_, std::nullopt));
  transport_->wait();
  watch_.end();
}

Tensor Group::receive(const Download& download) {
  if (download.arrived()) return download.tensor();
  const auto latest = watch_.sample().collectives;
  if (!latest.empty()) watch_.begin(latest.front());
  while (!download.arrived()) {
    watch_.check();
    if (transport_) transport_->check();
    std::this_thread::yield();
  }
  watch_.end();
  return download.tensor();
}

Tensor Group::total(const Tensor& tensor) {
  const Tensor sum = tensor.to(device_, /*non_blocking=*/false, /*copy=*/true);
  all_reduce(sum);
  wait();
  return receive(Download(sum));
}

}  // namespace dtrain::engine
