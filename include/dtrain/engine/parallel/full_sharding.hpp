#pragma once

#include <deque>

#include "dtrain/engine/parallel/blocks.hpp"
#include "dtrain/engine/parallel/sharding.hpp"

namespace dtrain::engine {

class GatheredBucket;

/// ZeRO-3, or FSDP: a rank keeps only its shard of every parameter, frozen ones included.
///
/// A block is gathered for its forward pass and again for its backward pass, and the block that came next the
/// last time is gathered meanwhile. What is in no block, or in several, is gathered for the whole pass. Every
/// rank must call the same blocks in the same order.
class FullSharding : public Sharded {
 public:
  using Send = std::function<void(size_t bucket)>;

  /// The model's parameters are on the host, contiguous, and it gets them back when this is destroyed.
  static std::unique_ptr<FullSharding> make(Model& model, const std::vector<NamedParameter>& trained,
                                            const std::vector<std::string>& patterns, at::Device device,
                                            Group& group);
  ~FullSharding() override;

  /// A pass, or an evaluation, lies between these. `send` is called for each bucket of parameters() once its
  /// gradients are in, and again if more come. An evaluation gives none.
  void begin_pass(Send send = nullptr);
  void begin_backward() { direction_ = kBackward; }
  void end_pass();

  /// Views of this rank's pieces of the parameters, each under `prefix` and its first name.
  NamedTensors pieces(const std::string& prefix) const;
  void load(const NamedTensors& state, const std::string& prefix);

  /// Gathers block by block. If `wanted`, it returns all the parameters under all their names, in spilled
  /// tensors, which the model also gets in the end.
  NamedTensors gather_whole(bool wanted);

  size_t blocks() const { return units_.size() - 1; }

  bool alone() const override { return false; }
  bool keeps_local_gradients() const override { return false; }
  void share_updates() const override {}

 private:
  enum Direction : uint8_t { kForward, kBackward };
  struct Plan;

  /// A block, or the rest of the model.
  struct Unit {
    Block block;
    std::vector<GatheredBucket*> buckets;
    std::optional<size_t> trained;  ///< Its bucket in parameters().
    std::array<Unit*, 2> next{};    ///< In each direction, the last time.
    bool is_sent = false;           ///< In this pass.
  };

  FullSharding(Model& model, const Plan& plan, at::Device device, Group& group);

  void enter(Unit& unit);
  void leave(Unit& unit, const Tree& output);
  void finish_backward_of_current();
  std::vector<const FlatParameters*> layouts() const;

  Model& model_;
  std::deque<FlatParameters> frozen_;  ///< For each type.
  std::vector<std::unique_ptr<GatheredBucket>> buckets_;
  std::vector<Unit> units_;  ///< The rest of the model is first.

  // Of the pass in progress.
  Send send_;
  Direction direction_ = kForward;
  Unit* current_ = nullptr;  ///< The block that is being called, or whose backward pass is running.
  Unit* ahead_ = nullptr;
  std::array<Unit*, 2> previous_{};
  uint64_t first_node_ = 0;  ///< The sequence number of autograd's first node in the latest call.
};

}  // namespace dtrain::engine
