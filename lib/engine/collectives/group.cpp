#include "dtrain/engine/collectives/group.hpp"

#include <numeric>

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "dtrain/common/text.hpp"
#include "transport.hpp"

namespace dtrain::engine {
namespace {

c10::intrusive_ptr<c10d::Store> connect_store(const Placement& placement, std::chrono::milliseconds timeout) {
  if (placement.size == 1) return c10::make_intrusive<c10d::HashStore>();  // It has no port.
  c10d::TCPStoreOptions options;
  options.port = placement.store_port;
  options.isServer = placement.hosts_store;
  options.waitWorkers = false;
  options.timeout = timeout;
  // torchrun keeps one store over restarts, with the addresses of dead workers in it.
  return c10::make_intrusive<c10d::PrefixStore>(
      fmt::format("dtrain/{}/{}", placement.attempt, placement.round),
      c10::make_intrusive<c10d::TCPStore>(placement.store_host, options));
}

c10::intrusive_ptr<c10d::Store> await_store(const Placement& placement, std::chrono::milliseconds timeout,
                                            const Watch& watch) try {
  return interruptibly(watch, [=] { return connect_store(placement, timeout); });
} catch (const GroupBroken& error) {
  throw GroupBroken(channel::Failure::kNoStore, std::nullopt, "{}", error.what());
}

/// The members agree on a transport first, since those that chose differently would wait for each other.
std::unique_ptr<Transport> connect(const TransportSetup& setup, std::string_view backend, at::Device device,
                                   int node) {
  const std::string way = fmt::format("{} {}", device.is_cpu() ? "cpu" : "gpu", backend);
  const std::vector<std::string> places = share(setup, "place", fmt::format("{} {}", way, node));
  const auto first_with = [&](std::string_view start) {
    return std::ranges::find_if(places, [&](const std::string& place) { return place.starts_with(start); });
  };
  if (const auto gpu = first_with("gpu"); device.is_cpu() && gpu != places.end()) {
    throw UsageError(
        "rank {} trains on a GPU, and rank {} has none; check its node, or set train.device to cpu",
        gpu - places.begin(), setup.index);
  }
  if (first_with("cpu gloo") != places.end() || first_with("gpu gloo") != places.end()) {
    return connect_gloo(setup);
  }
  return device.is_cpu() ? connect_nodes(setup, places) : connect_nccl(setup, device);
}

}  // namespace

channel::Collective Operation::describe() const {
  constexpr std::array kNames = {"all_reduce", "reduce_scatter", "all_gather", "broadcast"};
  return {.group = "0",
          .name = kNames.at(std::to_underlying(kind)),
          .sequence = sequence,
          .inputs = Tree(input).describe(),
          .pending = true};
}

ProcessGroupOptions ProcessGroupOptions::read(const Options& options, bool on_gpu) {
  const std::string backend = options.choice("backend", "auto", {"auto", "gloo", "nccl"});
  if (backend == "nccl" && !on_gpu) {
    options.refuse("backend", "nccl needs GPUs, and this job has none; use auto");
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

std::vector<std::string> share(const TransportSetup& setup, const std::string& topic,
                               const std::string& word) {
  std::vector<std::string> keys;
  keys.reserve(setup.members.size());
  for (const int member : setup.members) keys.push_back(fmt::format("{}/{}", topic, member));
  return interruptibly(setup.watch, [store = setup.store, keys, index = setup.index, word] {
    store->set(keys[index], word);
    std::vector<std::string> words;
    for (const auto& bytes : store->multiGet(keys)) words.emplace_back(bytes.begin(), bytes.end());
    return words;
  });
}

Group::Group(const Placement& placement, const ProcessGroupOptions& options, at::Device device, Watch& watch)
    : rank_(placement.rank), size_(placement.size), device_(device), watch_(watch) {
  if (size_ == 1 && options.backend != "nccl") return;
  watch_.begin(std::nullopt);
  TransportSetup setup{.store = await_store(placement, options.timeout, watch),
                       .members = std::vector<int>(size_),
                       .index = rank_,
                       .timeout = options.timeout,
                       .watch = watch};
  std::ranges::iota(setup.members, 0);
  transport_ = connect(setup, options.backend, device, placement.node);
  watch_.end();
}

Group::~Group() = default;

void Group::close() {
  if (transport_) transport_->close();
}

void Group::disconnect() { transport_.reset(); }

std::string Group::transport_name() const { return transport_ ? transport_->name() : ""; }

void Group::rethrow_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

Work Group::start(Operation operation) try {
  Work work;
  if (transport_) {
    operation.sequence = ++started_;
    transport_->start(operation);
    work.group_ = this;
    work.collective_ = operation.describe();
  } else if (!operation.output.is_same(operation.input)) {
    operation.output.copy_(operation.input);
  }
  return work;
} catch (...) {
  failure_ = std::current_exception();
  throw;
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

void Group::wait(channel::Collective collective) try {
  const int64_t sequence = collective.sequence;
  if (!transport_->blocks_host()) return transport_->wait(sequence);
  watch_.begin(std::move(collective));
  transport_->wait(sequence);
  watch_.end();
} catch (...) {
  failure_ = std::current_exception();
  throw;
}

Work& Work::operator=(Work&& other) noexcept {
  group_ = std::exchange(other.group_, nullptr);
  collective_ = std::move(other.collective_);
  return *this;
}

void Work::wait() {
  if (group_ != nullptr) std::exchange(group_, nullptr)->wait(std::move(collective_));
}

PendingResult Group::download(const Tensor& tensor) {
  PendingResult pending_result{Download(tensor)};
  if (const auto intact = transport_ ? transport_->intact() : std::nullopt) {
    // Each sum is larger than the last, so that what is left in a buffer cannot pass for it.
    const Tensor votes = *intact * started_;
    pending_result.expected_votes_ = started_ * size_;
    all_reduce(votes).wait();
    pending_result.votes_.emplace(votes);
  }
  return pending_result;
}

Tensor Group::receive(const PendingResult& pending_result) {
  while (!(pending_result.votes_ ? *pending_result.votes_ : pending_result.values_).arrived()) {
    watch_.check();
    if (transport_) transport_->check();
    std::this_thread::yield();
  }
  if (pending_result.votes_) {
    transport_->check();
    if (pending_result.votes_->tensor().item<int64_t>() != pending_result.expected_votes_) {
      throw GroupBroken(channel::Failure::kLostPeer, std::nullopt, "another rank broke off a collective");
    }
  }
  return pending_result.values();
}

Tensor Group::total(const Tensor& tensor) {
  const Tensor sum = tensor.to(device_, /*non_blocking=*/false, /*copy=*/true);
  all_reduce(sum).wait();
  return receive(download(sum));
}

}  // namespace dtrain::engine
