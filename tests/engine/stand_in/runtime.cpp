// The device itself: memory, streams and events, as LibTorch and the engine ask for them.

#include <cstring>
#include <map>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include "dtrain/engine/device/gpu_runtime.hpp"
#include "stand_in.hpp"
#include "stream.hpp"

namespace stand_in {
namespace {

constexpr int kPoolSize = 3;  // Small, so that whoever keeps taking streams soon meets another's.

int device_count = 0;
std::atomic<int64_t> waits = 0;
thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_stream_id = 0;

Stream& stream_of(c10::StreamId id) {
  static auto* streams = new std::array<Stream, 1 + kPoolSize>;
  return streams->at(id);
}

/// New memory is full of NaNs.
class Memory : public c10::Allocator {
 public:
  explicit Memory(c10::DeviceType type) : type_(type) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::memset(c10::alloc_cpu(bytes + 1), 0xff, bytes + 1);
    const std::scoped_lock lock(mutex);
    blocks.emplace(data, std::shared_ptr<void>(data, c10::free_cpu));
    return {data, data, release, type_ == kType ? c10::Device(kType, current_device) : c10::Device(type_)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  static std::shared_ptr<void> share(const void* data) {
    const std::scoped_lock lock(mutex);
    return blocks.contains(data) ? blocks.at(data) : nullptr;
  }

  static bool holds(const void* data) {
    const std::scoped_lock lock(mutex);
    return blocks.contains(data);
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(mutex);
    blocks.erase(data);
  }

  static inline std::mutex mutex;
  static inline std::map<const void*, std::shared_ptr<void>> blocks;
  c10::DeviceType type_;
};

class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(device_count);
  }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { current_device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, device.index())};
  }

  c10::Stream getStream(c10::Device device) const override { return named(device, current_stream_id); }
  c10::Stream getDefaultStream(c10::Device device) const override { return named(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    static std::atomic<int> taken = 0;
    return named(device, 1 + taken++ % kPoolSize);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return named(stream.device(), std::exchange(current_stream_id, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    destroyEvent(*event, 0);
    *event = new Event{stream_of(stream.id()), stream_of(stream.id()).end()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    stream_of(stream.id()).follow(static_cast<Event*>(event)->stream, static_cast<Event*>(event)->place);
  }
  bool queryEvent(void* event) const override {
    return static_cast<Event*>(event)->stream.has_reached(static_cast<Event*>(event)->place);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }

 private:
  struct Event {
    Stream& stream;
    int64_t place;
  };

  static c10::Stream named(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, device, id);
  }
};

class Hooks : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return Memory::holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator_; }

 private:
  mutable Memory pinned_{c10::kCPU};
  at::Generator generator_ = at::detail::createCPUGenerator();
};

class Runtime : public dtrain::engine::GpuRuntime {
 public:
  c10::DeviceType type() const override { return kType; }
  int count() const override { return device_count; }
  double peak_over_free_memory(c10::Device) const override { return 0; }

  std::function<void()> capture(const std::function<void()>& work) const override {
    TORCH_CHECK(current_stream_id != 0, "the default stream cannot be captured");
    std::vector<Stream::Kernel> launchers;
    current_stream().recording = &launchers;
    work();
    current_stream().recording = nullptr;
    return [launchers] {
      for (const auto& launcher : launchers) launcher();
    };
  }

  c10::intrusive_ptr<c10d::Backend> connect(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            c10::Device device) const override {
    return make_nccl(store, rank, size, device);
  }
};

}  // namespace

std::shared_ptr<void> share_memory(const at::Tensor& tensor) {
  return Memory::share(tensor.storage().data());
}

Stream& current_stream() { return stream_of(current_stream_id); }

void synchronize() {
  TORCH_CHECK(current_stream().recording == nullptr, "the host cannot wait during a capture");
  ++waits;
  current_stream().wait_for(current_stream().end());
}

int64_t host_waits() { return waits; }

namespace {

const bool kIsInstalled = [] {
  const char* gpus = std::getenv("STAND_IN_GPUS");
  if (gpus == nullptr) return false;
  static const Guard kGuard;
  static Memory memory(kType);
  static Hooks hooks;
  device_count = std::stoi(gpus);
  c10::register_privateuse1_backend("standin");
  c10::impl::DeviceGuardImplRegistrar(kType, &kGuard);
  c10::SetAllocator(kType, &memory);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  register_kernels();
  dtrain::engine::gpu_runtime() = std::make_unique<Runtime>();
  return true;
}();

}  // namespace

}  // namespace stand_in
