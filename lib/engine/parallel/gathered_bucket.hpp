#pragma once

#include "dtrain/engine/collectives/group.hpp"
#include "dtrain/engine/parallel/flat_parameters.hpp"

namespace dtrain::engine {

/// One bucket of sharded parameters, which have memory only between finish_gather() and release().
///
/// Autograd saves views of them, so their storage stays the same one, and is emptied and filled again. While
/// it is empty the parameters point elsewhere, at a storage that answers any use with an error.
class GatheredBucket {
 public:
  /// It starts released. Destroying it gives the parameters back the data that they came with.
  GatheredBucket(const FlatParameters& parameters, size_t bucket, const std::string& block, Group& group);
  GatheredBucket(const GatheredBucket&) = delete;
  GatheredBucket& operator=(const GatheredBucket&) = delete;
  ~GatheredBucket();

  /// Each may be called again, to no effect. All are collectives.
  void start_gather();
  void finish_gather();
  void release();

  /// While it is gathered: whether the model has written to this rank's shard of it, or given a parameter
  /// other data. A release would lose that. It is one flag, on the device.
  Tensor has_changed() const;

  /// Autograd keeps the half-precision copies that autocast makes of weights, which would add up to the whole
  /// model. So a gathered bucket makes those of its trained ones, and releases and fills them with its own
  /// memory. Autocast uses them until withdraw_casts().
  void offer_casts();
  static void withdraw_casts();

  /// While it is gathered: the data that the parameters will be left with becomes a copy of what they have
  /// now.
  void keep_whole();
  /// That data, for each parameter.
  std::vector<std::pair<Tensor, Tensor>> kept() const;

 private:
  enum class State { kReleased, kGathering, kGathered };

  struct Member {
    Tensor parameter;
    Tensor kept, gathered, absent;
  };

  struct Cast {
    Tensor source, copy;
  };

  Group& group_;
  Tensor shard_, whole_;
  std::vector<Member> members_;
  std::vector<Cast> casts_;
  State state_ = State::kReleased;
  Work gathering_;
};

}  // namespace dtrain::engine
