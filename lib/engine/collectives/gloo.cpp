#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "c10d_backend.hpp"

namespace dtrain::engine {
namespace {

class Gloo : public Transport {
 public:
  Gloo(c10::intrusive_ptr<c10d::Backend> backend, const Watch& watch)
      : backend_(std::move(backend)), watch_(watch) {}

  // Gloo cannot abort: its destructor waits until a pending operation loses its peer or times out.
  ~Gloo() override {
    std::thread([backend = std::move(backend_)]() mutable { backend.reset(); }).detach();
  }

  std::string name() const override { return "Gloo"; }

  void start(const Operation& operation) override {
    // Gloo's own reduce-scatter is this all-reduce too, but offers no future to wait on.
    const bool scatters = operation.kind == Operation::Kind::kReduceScatter;
    const Operation whole{Operation::Kind::kAllReduce, operation.input, operation.input};
    const auto work = start_on(*backend_, scatters ? whole : operation);
    auto ended = std::make_shared<std::promise<void>>();
    pending_[operation.sequence] = {operation, work, ended->get_future()};
    work->getFuture()->addCallback([ended](auto&) { ended->set_value(); });
  }

  void wait(int64_t sequence) override {
    const Pending pending = std::move(pending_.extract(sequence).mapped());
    while (pending.ended.wait_for(kCheckInterval) != std::future_status::ready) watch_.check();
    try {
      pending.work->wait();
    } catch (const std::exception& error) {
      throw broken_by("a collective failed", error.what());
    }
    const Operation& done = pending.operation;
    if (done.kind == Operation::Kind::kReduceScatter) {
      done.output.copy_(done.input.narrow(0, backend_->getRank() * done.output.numel(), done.output.numel()));
    }
  }

 private:
  struct Pending {
    Operation operation;
    c10::intrusive_ptr<c10d::Work> work;
    std::future<void> ended;
  };

  c10::intrusive_ptr<c10d::Backend> backend_;
  const Watch& watch_;
  std::map<int64_t, Pending> pending_;
};

}  // namespace

std::unique_ptr<Transport> connect_gloo(const TransportSetup& setup) {
  auto store = c10::make_intrusive<c10d::PrefixStore>(fmt::format("gloo-{}", setup.size()), setup.store);
  auto backend =
      interruptibly(setup.watch, [store, rank = setup.index, size = setup.size(), limit = setup.timeout] {
        return c10::make_intrusive<c10d::ProcessGroupGloo>(
            store, rank, size, c10d::ProcessGroupGloo::Options::create_default(limit));
      });
  return std::make_unique<Gloo>(std::move(backend), setup.watch);
}

}  // namespace dtrain::engine
