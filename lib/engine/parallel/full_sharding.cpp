#include "dtrain/engine/parallel/full_sharding.hpp"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/engine/core/pieces.hpp"
#include "dtrain/engine/core/random.hpp"
#include "dtrain/engine/core/spill.hpp"
#include "gathered_bucket.hpp"

namespace dtrain::engine {

/// Which unit each parameter is in.
struct FullSharding::Plan {
  /// Parameters of one kind, and the unit of each of their buckets.
  struct Kind {
    std::vector<NamedParameter> parameters;
    std::map<size_t, std::vector<size_t>> by_unit;

    void add(const NamedParameter& parameter, size_t unit) {
      by_unit[unit].push_back(parameters.size());
      parameters.push_back(parameter);
    }

    FlatParameters lay_out(at::Device device, const Group& group) const {
      return {parameters, by_unit | std::views::values | std::ranges::to<std::vector>(), group.rank(),
              group.size(), device};
    }
  };

  std::vector<Block> blocks;
  Kind trained;
  std::map<at::ScalarType, Kind> frozen;
};

std::unique_ptr<FullSharding> FullSharding::make(Model& model, const std::vector<NamedParameter>& trained,
                                                 const std::vector<std::string>& patterns, at::Device device,
                                                 Group& group) {
  Plan plan{.blocks = find_blocks(model, patterns)};
  std::map<const void*, size_t> unit_of;
  const auto all = model.named_parameters();
  for (const auto& item : all) {
    const auto block = std::ranges::find_if(
        plan.blocks, [&](const Block& each) { return item.key().starts_with(each.name + '.'); });
    const size_t unit = block == plan.blocks.end() ? 0 : block - plan.blocks.begin() + 1;
    const auto [known, is_new] = unit_of.emplace(item.value().unsafeGetTensorImpl(), unit);
    if (known->second != unit) known->second = 0;
  }
  for (const NamedParameter& parameter : trained) {
    plan.trained.add(parameter, unit_of.extract(parameter.tensor.unsafeGetTensorImpl()).mapped());
  }
  for (const auto& item : all) {
    if (const auto unit = unit_of.extract(item.value().unsafeGetTensorImpl())) {
      plan.frozen[item.value().scalar_type()].add({item.key(), item.value()}, unit.mapped());
    }
  }
  const SpillEviction eviction;
  return std::unique_ptr<FullSharding>(new FullSharding(model, plan, device, group));
}

FullSharding::FullSharding(Model& model, const Plan& plan, at::Device device, Group& group)
    : Sharded(model, plan.trained.lay_out(device, group), group),
      units_{{{"the model", nullptr}}},
      changed_(at::zeros({1}, at::device(device).dtype(at::kLong))) {
  for (const Block& block : plan.blocks) units_.push_back({block});
  const auto add_buckets = [&](const Plan::Kind& kind, const FlatParameters& layout) {
    for (const auto [bucket, index] : kind.by_unit | std::views::keys | std::views::enumerate) {
      Unit& unit = units_[index];
      buckets_.push_back(std::make_unique<GatheredBucket>(layout, bucket, unit.block.name, group));
      unit.buckets.push_back(buckets_.back().get());
      if (&layout == &parameters()) unit.trained = bucket;
    }
  };
  add_buckets(plan.trained, parameters());
  for (const Plan::Kind& kind : plan.frozen | std::views::values) {
    add_buckets(kind, frozen_.emplace_back(kind.lay_out(device, group)));
  }
  for (Unit& unit : units_ | std::views::drop(1)) {
    if (unit.buckets.empty()) continue;
    unit.block.module->set_hooks(
        {[this, &unit] { enter(unit); }, [this, &unit](const Tree& output) { leave(unit, output); }});
  }
}

FullSharding::~FullSharding() {
  for (const Unit& unit : units_ | std::views::drop(1)) unit.block.module->set_hooks({});
}

std::string FullSharding::describe() const { return "a shard of " + counted(units_.size() - 1, "block"); }

void FullSharding::begin_pass(const Send& send) {
  send_ = send;
  direction_ = kForward;
  previous_.fill(&units_.front());
  for (Unit& unit : units_) unit.is_sent = false;
  for (GatheredBucket* bucket : units_.front().buckets) bucket->finish_gather();
}

/// Autograd runs its nodes from the latest to the earliest. So when one block's turn comes, the block before
/// has finished. A call within the backward pass, which recomputes activations, counts as such a turn.
void FullSharding::enter(Unit& unit) {
  first_node_ = at::sequence_number::peek();
  if (current_ == &unit) return;
  if (current_ != nullptr && direction_ == kForward) {
    throw UsageError("{} calls {}, so they cannot both be blocks. Choose others with parallel.blocks",
                     current_->block.name, unit.block.name);
  }
  confirm_turn(unit);
  finish_backward_of_current();
  if (ahead_ != nullptr && ahead_ != &unit) std::ranges::for_each(ahead_->buckets, &GatheredBucket::release);
  std::ranges::for_each(unit.buckets, &GatheredBucket::finish_gather);
  current_ = std::exchange(previous_.at(direction_), &unit)->next.at(direction_) = &unit;
  ahead_ = unit.next.at(direction_) != &unit ? unit.next.at(direction_) : nullptr;
  if (ahead_ != nullptr) std::ranges::for_each(ahead_->buckets, &GatheredBucket::start_gather);
  if (direction_ == kForward) std::ranges::for_each(unit.buckets, &GatheredBucket::offer_casts);
}

void FullSharding::enter_backwards(Unit& unit) {
  if (direction_ == kBackward || current_ == nullptr || current_ == &unit) return enter(unit);
  throw UsageError(
      "the forward pass takes gradients through the blocks {} and {}, as for a gradient penalty. Name in "
      "parallel.blocks one module that calls them all, or set parallel.shard to gradients",
      current_->block.name, unit.block.name);
}

void FullSharding::leave(Unit& unit, const Tree& output) {
  for (const Tensor& leaf : output.leaves()) {
    // A view that is later changed in place drops out of the graph, and its base does not.
    for (const Tensor& tensor : {leaf, leaf.is_view() ? Tensor(leaf._base()) : leaf}) {
      if (!tensor.grad_fn() || tensor.grad_fn()->sequence_nr() < first_node_) continue;
      tensor.register_hook([this, &unit](const Tensor&) { enter_backwards(unit); });
    }
  }
  if (direction_ == kBackward) return;
  GatheredBucket::withdraw_casts();
  note_changes(unit);
  std::ranges::for_each(unit.buckets, &GatheredBucket::release);
  current_ = nullptr;
}

void FullSharding::finish_backward_of_current() {
  Unit* const unit = std::exchange(current_, nullptr);
  if (unit == nullptr) return;
  std::ranges::for_each(unit->buckets, &GatheredBucket::release);
  if (send_ && unit->trained) send_(*unit->trained);
  unit->is_sent = true;
}

void FullSharding::end_pass() {
  note_changes(units_.front());
  confirm_turn(units_.front());
  finish_backward_of_current();
  ahead_ = nullptr;
  for (const auto& bucket : buckets_) bucket->release();
  for (const Unit& unit : units_) {
    if (send_ && unit.trained && !unit.is_sent) send_(*unit.trained);
  }
}

void FullSharding::note_changes(const Unit& unit) {
  for (const GatheredBucket* bucket : unit.buckets) {
    changed_.masked_fill_(bucket->has_changed(), &unit - units_.data() + 1);
  }
}

/// Ranks that gathered different blocks of one size would mix their shards up unnoticed. On the CPU they
/// report every turn, before its collectives. A GPU's host would have to wait for that, so it reads whole
/// passes, late.
void FullSharding::confirm_turn(const Unit& unit) {
  const auto before = static_cast<int64_t>(Random(Purpose::kOrder, {turns_}).next() >> 33);
  turns_ = before << 32 | (&unit - units_.data()) << 1 | direction_;
  if (!changed_.is_cpu() && &unit != &units_.front()) return;
  const Tensor all = at::empty({2 * int64_t{group().size()}}, changed_.options());
  group().all_gather(all, at::cat({at::full_like(changed_, turns_), changed_})).wait();
  reports_.push_back(group().download(all));
  read_reports(changed_.is_cpu() ? 0 : 1);
}

void FullSharding::read_reports(size_t leaving) {
  for (; reports_.size() > leaving; reports_.pop_front()) {
    const Tensor all = group().receive(reports_.front()).view({-1, 2});
    const auto reports = all.accessor<int64_t, 2>();
    for (int rank = 0; rank < group().size(); ++rank) {
      if (reports[rank][0] == reports[0][0]) continue;
      const std::string first = describe_turn(reports[0][0]);
      const std::string other = describe_turn(reports[rank][0]);
      throw UsageError(
          "the ranks call different blocks{}. Turn off whatever skips layers, such as LayerDrop, or name in "
          "parallel.blocks the module whose forward calls them",
          first == other ? ""
                         : fmt::format(": rank 0 has come to {}, and rank {} to {}", first, rank, other));
    }
    if (const auto changed = all.select(1, 1).max().item<int64_t>(); changed > 0) {
      throw UsageError(
          "a call of {} changes a parameter, and a sharded one cannot keep that. Make it a buffer, or set "
          "parallel.shard to gradients",
          units_.at(changed - 1).block.name);
    }
  }
}

std::string FullSharding::describe_turn(int64_t turn) const {
  const size_t unit = static_cast<uint32_t>(turn) >> 1;
  if (unit == 0) return "the end of the pass";
  return units_.at(unit).block.name + ((turn & 1) == kBackward ? ", backwards" : "");
}

std::vector<const FlatParameters*> FullSharding::layouts() const {
  std::vector all{&parameters()};
  for (const FlatParameters& layout : frozen_) all.push_back(&layout);
  return all;
}

NamedTensors FullSharding::save(const std::string& prefix) {
  read_reports(0);
  NamedTensors found;
  for (const auto& item : model().named_buffers()) {
    found[prefix + item.key()] = item.value().detach().to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
  }
  for (const FlatParameters* layout : layouts()) {
    for (const FlatParameters::Entry& entry : layout->entries()) {
      // Rank 0 has an empty piece of a parameter without elements, which must not go missing.
      if (entry.mine.size == 0 && (entry.whole.size > 0 || group().rank() > 0)) continue;
      found[piece_name(prefix + entry.name, entry.offset())] = layout->own_values(entry);
    }
  }
  return found;
}

void FullSharding::load(const NamedTensors& state, const std::string& prefix) {
  const SpillEviction eviction;
  for (const FlatParameters* layout : layouts()) {
    for (const FlatParameters::Entry& entry : layout->entries()) {
      copy_stretch(state, prefix + entry.name, entry.offset(), layout->own_values(entry));
    }
  }
  for (const auto& item : model().named_buffers()) item.value().detach().copy_(state.at(prefix + item.key()));
}

NamedTensors FullSharding::weights(bool wanted) {
  read_reports(0);
  const SpillEviction eviction;
  std::map<const void*, Tensor> values;
  for (const auto& bucket : buckets_) {
    bucket->finish_gather();
    group().receive(group().download(parameters().values().narrow(0, 0, 1)));  // So it was not broken off.
    if (wanted) bucket->keep_whole();
    bucket->release();
    for (const auto& [parameter, kept] : bucket->kept()) values[parameter.unsafeGetTensorImpl()] = kept;
  }
  NamedTensors whole;
  for (const auto& item : model().named_buffers()) whole[item.key()] = item.value().detach();
  for (const auto& item : wanted ? model().named_parameters() : torch::OrderedDict<std::string, Tensor>()) {
    whole[item.key()] = values.at(item.value().unsafeGetTensorImpl());
  }
  return whole;
}

}  // namespace dtrain::engine
