#include "dtrain/engine/collectives/group.hpp"

#include <numeric>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "dtrain/common/text.hpp"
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

c10::intrusive_ptr<c10d::Store> await_store(const Placement& placement, std::chrono::milliseconds timeout,
                                            const Watch& watch) try {
  return interruptibly(watch, [=] { return connect_store(placement, timeout); });
} catch (const GroupBroken& error) {
  throw GroupBroken(channel::Failure::kNoStore, std::nullopt, "{}", error.what());
}

/// The members agree on a transport first, since those that chose differently would wait for each other.
std::unique_ptr<Transport> connect(const Meeting& meeting, const std::string& backend, int node) {
  const std::vector<std::string> places = share(meeting, "place", fmt::format("{} {}", backend, node));
  const auto first_with = [&](std::string_view name) {
    return std::ranges::find_if(places, [&](const std::string& place) { return place.starts_with(name); });
  };
  if (backend == "nccl") return connect_nccl(meeting);
  if (const auto gpu = first_with("nccl"); gpu != places.end()) {
    throw UsageError(
        "rank {} trains on a GPU, and rank {} has none; check its node, or set train.device to cpu",
        gpu - places.begin(), meeting.index);
  }
  return first_with("gloo") != places.end() ? connect_gloo(meeting) : connect_nodes(meeting, places);
}

channel::Collective describe(const Operation& operation) {
  constexpr std::array kNames = {"all_reduce", "reduce_scatter", "all_gather", "broadcast"};
  return {.group = "0",
          .name = kNames.at(std::to_underlying(operation.kind)),
          .sequence = operation.sequence,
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

GroupBroken broken_by(std::string_view doing, std::string_view reason) {
  const std::string words = to_lower(reason);
  const bool late = words.contains("timed out") || words.contains("timeout");
  return {late ? channel::Failure::kTimedOut : channel::Failure::kLostPeer, std::nullopt, "{}: {}", doing,
          reason};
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
  Meeting meeting{.store = await_store(placement, options.timeout, watch),
                  .members = std::vector<int>(size_),
                  .index = rank_,
                  .timeout = options.timeout,
                  .watch = watch};
  std::ranges::iota(meeting.members, 0);
  transport_ = connect(meeting, device.is_cuda() ? "nccl" : options.backend, placement.node);
  watch_.end();
}

Group::~Group() = default;

void Group::close() {
  if (transport_) transport_->close();
}

void Group::disconnect() { transport_.reset(); }

std::string Group::transport_name() const { return transport_ ? transport_->name() : ""; }

Work Group::start(Operation operation) {
  Work work;
  if (transport_) {
    operation.sequence = ++started_;
    transport_->start(operation);
    work.group_ = this;
    work.collective_ = describe(operation);
  } else if (!operation.output.is_same(operation.input)) {
    operation.output.copy_(operation.input);
  }
  return work;
}

Work Group::all_reduce(const Tensor& tensor) { return start({Operation::Kind::kAllReduce, tensor, tensor}); }

Work Group::reduce_scatter(const Tensor& part, const Tensor& whole) {
  return start({Operation::Kind::kReduceScatter, part, whole});
}

Work Group::all_gather(const Tensor& whole, const Tensor& part) {
  return start({Operation::Kind::kAllGather, whole, part});
}

Work Group::broadcast(const Tensor& tensor, int root) {
  return start({Operation::Kind::kBroadcast, tensor, tensor, root});
}

void Group::wait(channel::Collective collective) {
  const int64_t sequence = collective.sequence;
  watch_.begin(std::move(collective));
  transport_->wait(sequence);
  watch_.end();
}

Work& Work::operator=(Work&& other) noexcept {
  group_ = std::exchange(other.group_, nullptr);
  collective_ = std::move(other.collective_);
  return *this;
}

void Work::wait() {
  if (group_ != nullptr) std::exchange(group_, nullptr)->wait(std::move(collective_));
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
  all_reduce(sum).wait();
  return receive(Download(sum));
}

}  // namespace dtrain::engine
