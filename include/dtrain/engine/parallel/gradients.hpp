#pragma once

#include <set>

#include "dtrain/engine/parallel/options.hpp"

namespace dtrain::engine {

/// Takes each gradient from autograd as it appears, adds up a step's backward passes, and sums over the ranks
/// bucket by bucket while the last pass is still running.
class Gradients {
 public:
  /// Without `overlap`, buckets leave only at flush().
  Gradients(Sharding& sharding, at::ScalarType exchange_type, bool overlap);
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  ~Gradients();

  /// The next backward pass is the step's last, so buckets may leave as they fill.
  void expect_last_pass();

  /// What the hooks on the parameters call.
  void add(size_t entry, const Tensor& gradient);
  /// Until this, a gradient must keep its values: on a GPU, many are stored by one kernel.
  void store_held();

  /// Starts summing what a bucket has got since it last left. Only where local gradients are not kept may it
  /// leave more than once in a step.
  void send(size_t index);

  /// Forgets the passes so far.
  void discard();

  /// Starts the buckets that are left. Returns which parameters this rank had a gradient for.
  std::vector<bool> flush();
  /// Waits for the buckets that have left, which ends the step.
  void finish();

  /// The sums, as an owned buffer. Unused parameters have zeros.
  const Tensor& owned() const { return owned_; }
  /// Of the whole gradient, the same on all ranks.
  Tensor squared_norm() const;

 private:
  struct Bucket {
    Tensor local;  ///< This rank's gradients. The sharding may not keep them from step to step.
    Work sending;
    Tensor summed;   ///< In flight, where the sum does not arrive in owned_ itself.
    int sums = 0;    ///< That have been started in this step.
    size_t missing;  ///< Gradients that the last pass has yet to give.
  };

  /// Gradients that have yet to be stored, and their places.
  struct Held {
    std::vector<Tensor> places;
    std::vector<Tensor> gradients;
  };

  Tensor local_view(size_t entry);
  void wait();
  void hold(size_t entry, const Tensor& gradient);

  const FlatParameters& parameters_;
  Sharding& sharding_;
  at::ScalarType exchange_type_;
  bool overlap_;
  Tensor owned_;
  std::vector<Bucket> buckets_;
  std::vector<bool> used_;
  Held to_copy_;
  Held to_add_;
  std::set<size_t> held_entries_;
  size_t held_bytes_ = 0;
  bool overlapping_ = false;
  size_t sent_ = 0;
};

}  // namespace dtrain::engine
