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
/// rank must call the same blocks in the same order, and none may change a parameter. Both are checked.
class FullSharding : public Sharded {
 public:
  /// The model's parameters are on the host, contiguous, and it gets them back when this is destroyed.
  static std::unique_ptr<FullSharding> make(Model& model, const std::vector<NamedParameter>& trained,
                                            const std::vector<std::string>& patterns, at::Device device,
                                            Group& group);
  ~FullSharding() override;

  bool holds_pieces() const override { return true; }
  std::string describe() const override;

  void begin_pass(const Send& send) override;
  void begin_backward() override { direction_ = kBackward; }
  void end_pass() override;

  /// Gathers block by block, into spilled tensors.
  NamedTensors weights(bool wanted) override;
  /// A piece is under its parameter's first name.
  NamedTensors save(const std::string& prefix) override;
  void load(const NamedTensors& state, const std::string& prefix) override;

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
  void enter_backwards(Unit& unit);
  void leave(Unit& unit, const Tree& output);
  void finish_backward_of_current();
  std::vector<const FlatParameters*> layouts() const;
  void note_changes(const Unit& unit);
  void confirm_turn(const Unit& unit);
  void read_reports(size_t leaving);
  std::string describe_turn(int64_t turn) const;

  std::deque<FlatParameters> frozen_;  ///< For each type.
  std::vector<std::unique_ptr<GatheredBucket>> buckets_;
  std::vector<Unit> units_;  ///< The rest of the model is first.

  // Of the pass in progress.
  Send send_;
  Direction direction_ = kForward;
  Unit* current_ = nullptr;  ///< The block that is being called, or whose backward pass is running.
  Unit* ahead_ = nullptr;
  std::array<Unit*, 2> previous_{};
  int64_t turns_ = 0;  ///< The latest turn in its low bits, and above them a checksum of those before.
  Tensor changed_;     ///< One more than the index of a unit whose parameters the model has changed, or 0.
  std::deque<PendingResult> reports_;  ///< Those two of every rank, not yet read.
  uint64_t first_node_ = 0;            ///< The sequence number of autograd's first node in the latest call.
};

}  // namespace dtrain::engine
