#pragma once

#include <future>
#include <span>
#include <thread>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "dtrain/engine/collectives/group.hpp"

namespace c10d {
class Backend;
}

namespace dtrain::engine {

struct Operation {
  enum class Kind { kAllReduce, kReduceScatter, kAllGather, kBroadcast };

  channel::Collective describe() const;

  Kind kind;
  Tensor output;
  Tensor input;
  int root = 0;
  int64_t sequence = 0;  ///< Rises with each operation that a transport is given.
};

/// One way of carrying a group's collectives, with Group's contract.
class Transport {
 public:
  virtual ~Transport() = default;
  virtual std::string name() const = 0;
  virtual void start(const Operation& operation) = 0;
  virtual void wait(int64_t sequence) = 0;
  /// If wait() does not, the transport itself tells the watch what is pending.
  virtual bool blocks_host() const { return true; }
  /// Throws if work that was left to run on the device has failed.
  virtual void check() {}
  /// For a transport whose collectives can end with garbage because some rank has aborted: a number on the
  /// device, which is 1 if this rank had not when the device came to it, and else 0.
  virtual std::optional<Tensor> intact() { return std::nullopt; }
  virtual void close() {}
};

/// What some of the job's ranks need to set up a transport among themselves.
struct TransportSetup {
  c10::intrusive_ptr<c10d::Store> store;
  std::vector<int> members;  ///< Their ranks in the job, in order.
  int index;                 ///< This worker's place among them.
  std::chrono::milliseconds timeout;
  Watch& watch;

  int size() const { return static_cast<int>(members.size()); }
};

/// How often a wait calls Watch::check.
inline constexpr std::chrono::milliseconds kCheckInterval{2};

/// What c10d or Gloo threw. They have one type for everything, so only their words tell a timeout.
GroupBroken broken_by(std::string_view doing, std::string_view reason);

/// Runs a call of c10d's that cannot be interrupted on a thread that can be left behind, so `work` must own
/// all that it uses.
template <typename Work>
auto interruptibly(const Watch& watch, Work work) {
  std::packaged_task<decltype(work())()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  while (result.wait_for(kCheckInterval) != std::future_status::ready) watch.check();
  try {
    return result.get();
  } catch (const c10::Error& error) {
    throw broken_by("cannot join the other workers", error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw broken_by("cannot join the other workers", error.what());
  }
}

/// Gives each member what all of them have said under `topic`.
std::vector<std::string> share(const TransportSetup& setup, const std::string& topic,
                               const std::string& word);

std::unique_ptr<Transport> connect_gloo(const TransportSetup& setup);
std::unique_ptr<Transport> connect_nccl(const TransportSetup& setup, at::Device device);
/// Null, for every member, unless all of them can map the same memory.
std::unique_ptr<Transport> connect_shared_memory(const TransportSetup& setup);
/// Shared memory within each node and Gloo between nodes. `nodes` names each member's.
std::unique_ptr<Transport> connect_nodes(const TransportSetup& setup, const std::vector<std::string>& nodes);

}  // namespace dtrain::engine
