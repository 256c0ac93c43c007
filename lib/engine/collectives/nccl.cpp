#include <c10/cuda/CUDAFunctions.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "c10d_backend.hpp"

namespace dtrain::engine {
namespace {

class Nccl : public Transport {
 public:
  explicit Nccl(c10::intrusive_ptr<c10d::Backend> backend) : backend_(std::move(backend)) {}

  // Aborting ends the kernels that wait for a dead peer, which frees this GPU's streams for the next group.
  ~Nccl() override {
    if (backend_) backend_->abort();
  }

  void close() override { std::exchange(backend_, {})->shutdown(); }

  std::string name() const override { return "NCCL"; }

  void start(const Operation& operation) override try {
    pending_[operation.sequence] = start_on(*backend_, operation);
  } catch (const c10::DistError& error) {
    throw broken_by("a collective failed", error.what_without_backtrace());
  }

  void wait(int64_t sequence) override {
    check();
    pending_.extract(sequence).mapped()->synchronize();
  }

  void check() override {
    const c10d::ErrorType error = backend_->getError();
    if (error == c10d::ErrorType::TIMEOUT) {
      throw GroupBroken(channel::Failure::kTimedOut, std::nullopt, "a collective of NCCL's timed out");
    }
    if (error != c10d::ErrorType::SUCCESS) {
      throw GroupBroken(channel::Failure::kLostPeer, std::nullopt, "NCCL lost another rank, or the network");
    }
  }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
  std::map<int64_t, c10::intrusive_ptr<c10d::Work>> pending_;
};

}  // namespace

std::unique_ptr<Transport> connect_nccl(const Meeting& meeting) {
  // On an error the watchdog is to abort the communicator and spare the process, which check() then tells.
  ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", /*overwrite=*/1);
  const at::Device device(at::kCUDA, c10::cuda::current_device());
  auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = meeting.timeout;
  return std::make_unique<Nccl>(interruptibly(
      meeting.watch, [store = meeting.store, rank = meeting.index, size = meeting.size(), options, device] {
        c10::cuda::set_device(device.index());
        auto backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, size, options);
        backend->eagerConnectSingleDevice(device);
        return backend;
      }));
}

}  // namespace dtrain::engine
