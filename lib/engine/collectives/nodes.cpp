#include <ATen/ops/full.h>

#include "transport.hpp"

namespace dtrain::engine {
namespace {

/// Sums within each node first, so that one copy of the gradients crosses the network from each.
class TwoLevels : public Transport {
 public:
  /// `within` is null on a node of one worker, and `between` on all but the first worker of a node.
  TwoLevels(std::unique_ptr<Transport> all, std::unique_ptr<Transport> within,
            std::unique_ptr<Transport> between)
      : all_(std::move(all)), within_(std::move(within)), between_(std::move(between)) {}

  std::string name() const override { return "shared memory and Gloo"; }

  void start(const Operation& operation) override {
    if (operation.kind == Operation::Kind::kAllReduce) {
      queued_.push_back(operation);
    } else {
      all_->start(operation);
    }
  }

  void wait(int64_t sequence) override {
    // Every queued sum sets out, so that the later ones cross the network while this one is handed round.
    for (const Operation& sum : std::exchange(queued_, {})) {
      if (within_) run(*within_, sum);
      if (between_) between_->start(sum);
      crossing_[sum.sequence] = sum.output;
    }
    const auto sum = crossing_.extract(sequence);
    if (!sum) return all_->wait(sequence);
    if (between_) between_->wait(sequence);
    if (within_) run(*within_, {Operation::Kind::kBroadcast, sum.mapped(), sum.mapped()});
  }

  static void run(Transport& transport, const Operation& operation) {
    transport.start(operation);
    transport.wait(operation.sequence);
  }

 private:
  std::unique_ptr<Transport> all_;
  std::unique_ptr<Transport> within_;
  std::unique_ptr<Transport> between_;
  std::vector<Operation> queued_;
  std::map<int64_t, Tensor> crossing_;
};

/// The setup for some members; its index is -1 if this worker is not among them.
template <typename Chosen>
TransportSetup among(const TransportSetup& all, Chosen chosen) {
  TransportSetup some{.store = all.store, .index = -1, .timeout = all.timeout, .watch = all.watch};
  for (int i = 0; i < all.size(); ++i) {
    if (!chosen(i)) continue;
    if (i == all.index) some.index = some.size();
    some.members.push_back(all.members[i]);
  }
  return some;
}

}  // namespace

std::unique_ptr<Transport> connect_nodes(const TransportSetup& setup, const std::vector<std::string>& nodes) {
  const TransportSetup neighbours = among(setup, [&](int i) { return nodes[i] == nodes[setup.index]; });
  const TransportSetup leaders = among(setup, [&](int i) { return i == 0 || nodes[i] != nodes[i - 1]; });

  auto within = neighbours.size() > 1 ? connect_shared_memory(neighbours) : nullptr;
  if (within && leaders.size() == 1) return within;
  auto all = connect_gloo(setup);
  const Tensor failures = at::full({1}, neighbours.size() > 1 && !within ? 1 : 0, at::kInt);
  TwoLevels::run(*all, {Operation::Kind::kAllReduce, failures, failures});
  if (failures.item<int>() > 0 || leaders.size() == setup.size()) return all;
  auto between = leaders.index >= 0 ? connect_gloo(leaders) : nullptr;
  return std::make_unique<TwoLevels>(std::move(all), std::move(within), std::move(between));
}

}  // namespace dtrain::engine
