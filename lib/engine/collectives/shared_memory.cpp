#include <algorithm>
#include <cstring>
#include <deque>

#include <ATen/CPUFunctions.h>
#include <ATen/ops/from_blob.h>

#include "segment.hpp"
#include "transport.hpp"

namespace dtrain::engine {
namespace {

/// Collectives between the workers of a node. Tensors pass through the segment a slot at a time, which stays
/// in cache. Sums are taken in rank order, so every rank gets the same bits on every run.
///
/// The work is done in wait(): it needs this core, so there is nothing to gain by overlapping it.
class SharedMemory : public Transport {
 public:
  SharedMemory(std::unique_ptr<Segment> segment, const TransportSetup& setup)
      : segment_(std::move(segment)), setup_(setup), rank_(setup.index), size_(setup.size()) {}

  std::string name() const override { return "shared memory"; }

  void start(const Operation& operation) override { queue_.push_back(operation); }

  void wait(int64_t sequence) override {
    for (; !queue_.empty() && queue_.front().sequence <= sequence; queue_.pop_front()) run(queue_.front());
  }

 private:
  // Below this, or with two ranks, a second barrier costs more than having every rank sum everything.
  static constexpr size_t kSmallBytes = size_t{32} << 10;
  // Two ranks meet cheaply, so they gain from passes that fit a core's own cache. More ranks lose by them.
  static constexpr size_t kPairPassBytes = size_t{512} << 10;

  void run(const Operation& operation) {
    type_ = operation.input.scalar_type();
    purpose_ = operation.input.nbytes() * 4 + static_cast<uint64_t>(operation.kind);
    auto* output = static_cast<char*>(operation.output.data_ptr());
    const auto* input = static_cast<const char*>(operation.input.const_data_ptr());
    const size_t bytes = std::min(operation.output.nbytes(), operation.input.nbytes());
    const bool scatters = operation.kind == Operation::Kind::kReduceScatter;
    const size_t pass = size_ == 2 ? kPairPassBytes : Segment::kSlotBytes;
    const size_t stride = scatters ? pass / size_ / 64 * 64 : pass;
    for (size_t done = 0; done < bytes; done += stride) {
      const size_t length = std::min(stride, bytes - done);
      if (scatters) {
        reduce_scatter(output + done, input + done, length, bytes);
      } else if (operation.kind == Operation::Kind::kAllGather) {
        all_gather(output + done, input + done, length, bytes);
      } else if (operation.kind == Operation::Kind::kBroadcast) {
        broadcast(output + done, length, operation.root);
      } else if (size_ == 2 || length <= kSmallBytes) {
        all_reduce_at_once(output + done, length);
      } else {
        all_reduce(output + done, length);
      }
    }
  }

  void barrier() { segment_->barrier(purpose_, setup_.timeout, setup_.watch); }

  /// Sums what the members put at `offset` of their slots, with `own` in place of this rank's.
  void sum(char* output, const char* own, size_t offset, size_t length) const {
    const auto count = static_cast<int64_t>(length / c10::elementSize(type_));
    const auto view = [&](const char* start) {
      return at::from_blob(const_cast<char*>(start), {count}, type_);
    };
    const auto term = [&](int member) {
      return view(member == rank_ ? own : segment_->inbox(member) + offset);
    };
    Tensor total = view(output);
    at::cpu::add_out(total, term(0), term(1));
    for (int member = 2; member < size_; ++member) at::cpu::add_(total, term(member));
  }

  void all_reduce_at_once(char* data, size_t length) {
    std::memcpy(segment_->outbox(), data, length);
    barrier();
    // The first addition overwrites `data`, so only its two terms can be read from there.
    sum(data, rank_ < 2 ? data : segment_->inbox(rank_), 0, length);
  }

  /// Each rank sums one share and hands it round.
  void all_reduce(char* data, size_t length) {
    const size_t share = (length / size_ + 64) / 64 * 64;
    const auto start_of = [&](int member) { return std::min(member * share, length); };
    const size_t begin = start_of(rank_);
    const size_t end = start_of(rank_ + 1);
    std::memcpy(segment_->outbox(), data, begin);
    std::memcpy(segment_->outbox() + end, data + end, length - end);
    barrier();
    sum(segment_->outbox(), data + begin, begin, end - begin);
    barrier();
    for (int member = 0; member < size_; ++member) {
      std::memcpy(data + start_of(member), segment_->inbox(member), start_of(member + 1) - start_of(member));
    }
  }

  void reduce_scatter(char* part, const char* whole, size_t length, size_t part_bytes) {
    for (int member = 0; member < size_; ++member) {
      if (member != rank_) {
        std::memcpy(segment_->outbox() + member * length, whole + member * part_bytes, length);
      }
    }
    barrier();
    sum(part, whole + rank_ * part_bytes, rank_ * length, length);
  }

  void all_gather(char* whole, const char* part, size_t length, size_t part_bytes) {
    std::memcpy(segment_->outbox(), part, length);
    barrier();
    for (int member = 0; member < size_; ++member) {
      char* place = whole + member * part_bytes;
      if (place != part) std::memcpy(place, segment_->inbox(member), length);
    }
  }

  void broadcast(char* data, size_t length, int root) {
    if (rank_ == root) std::memcpy(segment_->outbox(), data, length);
    barrier();
    if (rank_ != root) std::memcpy(data, segment_->inbox(root), length);
  }

  std::unique_ptr<Segment> segment_;
  TransportSetup setup_;
  int rank_;
  int size_;
  std::deque<Operation> queue_;
  at::ScalarType type_ = at::kFloat;  ///< Of the operation in progress.
  uint64_t purpose_ = 0;
};

}  // namespace

std::unique_ptr<Transport> connect_shared_memory(const TransportSetup& setup) {
  auto segment = setup.index == 0 ? Segment::open("", setup.members, 0) : nullptr;
  const std::string address = share(setup, "segment", segment ? segment->address() : "").front();
  if (setup.index != 0) segment = Segment::open(address, setup.members, setup.index);
  const auto answers = share(setup, "mapped", segment ? "yes" : "no");
  if (std::ranges::contains(answers, "no")) return nullptr;
  return std::make_unique<SharedMemory>(std::move(segment), setup);
}

}  // namespace dtrain::engine
