#pragma once

#include <string>
#include <vector>

#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

struct NamedParameter {
  std::string name;
  Tensor tensor;
};

/// The trainable parameters, moved into one buffer that is cut into buckets. Each bucket is cut again into
/// equal shards, and a rank owns one of each: the whole bucket, if the job is not sharded.
///
/// Gradients and optimizer state are *owned buffers*: this rank's shards, end to end.
class FlatParameters {
 public:
  struct Span {
    int64_t begin = 0;
    int64_t size = 0;

    Tensor of(const Tensor& flat) const { return flat.narrow(0, begin, size); }
  };
  struct Entry : NamedParameter {
    size_t bucket;
    Span whole;  ///< In the flat buffer.
    Span mine;   ///< The part of that which this rank owns; it may be empty.
    Span owned;  ///< The same part, in an owned buffer.

    /// Where that part begins in the parameter.
    int64_t offset() const { return mine.size > 0 ? mine.begin - whole.begin : 0; }
  };
  struct Bucket {
    Span whole, mine, owned;
    std::vector<size_t> entries;
  };

  /// Buckets run from the last parameter to the first, as gradients tend to arrive. Strides are kept.
  FlatParameters(const std::vector<NamedParameter>& parameters, int64_t bucket_bytes, int shard, int shards);

  /// With the buckets given, as places in `parameters`, which are contiguous and are left as they are. Only
  /// this rank's shards are copied, so values() is an owned buffer.
  FlatParameters(const std::vector<NamedParameter>& parameters,
                 const std::vector<std::vector<size_t>>& buckets, int shard, int shards, at::Device device);

  const Tensor& values() const { return values_; }
  /// The part of values() that is this rank's of that parameter.
  Tensor own_values(const Entry& entry) const { return (is_whole_ ? entry.mine : entry.owned).of(values_); }
  /// In the order given.
  const std::vector<Entry>& entries() const { return entries_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }

  Tensor new_owned_buffer() const;

  /// Throws UsageError if the model has given a parameter other memory, which no update would reach.
  void require_in_place() const;

  /// The entry's place, in its own shape, in a buffer that starts at `origin` of the flat one.
  static Tensor view(const Entry& entry, const Tensor& buffer, int64_t origin = 0);

 private:
  void add_bucket(const std::vector<NamedParameter>& parameters, const std::vector<size_t>& members,
                  int shard);
  int64_t size() const {
    return buckets_.empty() ? 0 : buckets_.back().whole.begin + buckets_.back().whole.size;
  }

  int shards_;
  bool is_whole_;
  std::vector<Entry> entries_;
  std::vector<Bucket> buckets_;
  Tensor values_;
};

}  // namespace dtrain::engine
