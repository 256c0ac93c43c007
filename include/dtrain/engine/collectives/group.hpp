#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "dtrain/engine/collectives/placement.hpp"
#include "dtrain/engine/collectives/watch.hpp"
#include "dtrain/engine/config/options.hpp"
#include "dtrain/engine/device/device.hpp"

namespace dtrain::engine {

class Transport;
struct Operation;

struct ProcessGroupOptions {
  static ProcessGroupOptions read(const Options& options, bool on_gpu);

  /// "auto" is NCCL on GPUs. On the CPU, it is shared memory within a node and Gloo between nodes.
  std::string backend = "auto";
  std::chrono::milliseconds timeout{600'000};
};

class Group;

/// A collective in progress, which its Group must outlive.
class [[nodiscard]] Work {
 public:
  /// One that has finished.
  Work() = default;
  Work(Work&& other) noexcept { *this = std::move(other); }
  Work& operator=(Work&& other) noexcept;
  ~Work() = default;

  /// What follows sees its result. It does not wait for collectives that were started later, and on a GPU the
  /// host does not block at all. A second call does nothing.
  void wait();

 private:
  friend class Group;

  Group* group_ = nullptr;
  channel::Collective collective_;
};

/// A result on its way to the host, with the evidence of whether it is whole.
class PendingResult {
 public:
  /// Valid once Group::receive has returned.
  const Tensor& values() const { return values_.tensor(); }

 private:
  friend class Group;

  explicit PendingResult(Download values) : values_(std::move(values)) {}

  Download values_;
  std::optional<Download> votes_;
  int64_t expected_votes_ = 0;
};

/// The workers of one attempt. Every rank starts the same collectives and waits for each, with the starts and
/// the waits in the same order. Tensors are contiguous, and left alone until then. Reductions are sums.
///
/// Any call may throw GroupBroken or what the watch throws. The group is then only fit to be destroyed,
/// which never blocks, and the tensors of unfinished collectives may be overwritten at any later time.
class Group {
 public:
  /// Waits for all the ranks.
  Group(const Placement& placement, const ProcessGroupOptions& options, at::Device device, Watch& watch);
  ~Group();

  int rank() const { return rank_; }
  int size() const { return size_; }
  std::string transport_name() const;

  Work all_reduce(const Tensor& tensor);
  /// `part` gets this rank's share of the sum of `whole`, which may be spoilt.
  Work reduce_scatter(const Tensor& part, const Tensor& whole);
  /// `part` may be this rank's share of `whole`.
  Work all_gather(const Tensor& whole, const Tensor& part);
  Work broadcast(const Tensor& tensor, int root);

  /// Starts a copy to the host. It is a collective, though each rank may give another tensor.
  PendingResult download(const Tensor& tensor);
  /// Blocks the host until the copy has arrived. If it returns, every collective that had been waited for
  /// before the download was whole.
  Tensor receive(const PendingResult& pending_result);

  /// The sum over ranks of a tensor, on the host.
  Tensor total(const Tensor& tensor);

  /// Throws what a start or a wait has thrown, if any has. Python's frames keep only an exception's text.
  void rethrow_failure() const;

  /// Ends the group in good order, after its last collective.
  void close();

  /// Drops the connections, which lets the device go on past collectives that will never end.
  void disconnect();

 private:
  friend class Work;

  Work start(Operation operation);
  void wait(channel::Collective collective);

  int rank_;
  int size_;
  at::Device device_;
  Watch& watch_;
  std::unique_ptr<Transport> transport_;  ///< Null for a job of one, unless it asks for NCCL.
  int64_t started_ = 0;
  std::exception_ptr failure_;
};

}  // namespace dtrain::engine
