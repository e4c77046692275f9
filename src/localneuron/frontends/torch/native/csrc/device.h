// What PyTorch asks of an accelerator: a device guard with streams and events, generators and pinned memory.
// Every operator has finished when it returns, so there is never anything to wait for.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include <chrono>

#include "allocator.h"

namespace localneuron {

inline thread_local c10::StreamId current_streams[kMaxDevices];

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kNeuron, index_of(device.index())}, id);
  }

  c10::DeviceType type() const override { return kNeuron; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kNeuron, current_device()}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    // A thread that has only passed through the default device still follows a change of it.
    if (device.has_index()) chosen_device = device.index() == default_device ? -1 : device.index();
  }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK_VALUE(device.index() < device_count, "Invalid device id: ", int{device.index()},
                      ". Valid range is 0 to ", device_count - 1);
    uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[index_of(device.index())]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<c10::StreamId> last{0};
    return stream(device, ++last);
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }

  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto time = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(time).count();
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock::time_point*>(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override { call_back("localneuron_device::synchronize", {}); }
};

// A seed and an offset, as a Philox generator has. `generators.py` draws from them.
struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(c10::DeviceIndex index) : GeneratorImpl({kNeuron, index}, c10::DispatchKeySet(kNeuronKey)) {}

  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t current_seed() const override { return state[0]; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state[0];
  }

  void set_state(const c10::TensorImpl& given) override {
    TORCH_CHECK_TYPE(given.is_cpu() && given.dtype() == at::kByte, "RNG state must be a torch.ByteTensor");
    TORCH_CHECK(given.is_contiguous() && (given.numel() == 8 || given.numel() == 16), "RNG state is wrong size");
    state[1] = 0;
    std::memcpy(state, given.data(), given.numel());
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->state, state, sizeof state);
    return copy;
  }
};

inline auto& pinned = *new std::set<const void*>;
inline std::mutex pinned_lock;

// Ordinary memory, which is remembered so that `is_pinned` can tell.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(size);
    std::lock_guard guard(pinned_lock);
    pinned.insert(data);
    return {data, data, &release, c10::kCPU};
  }

  static void release(void* data) {
    std::lock_guard guard(pinned_lock);
    pinned.erase(data);
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { Guard().setDevice({kNeuron, index}); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override { return Guard().exchangeDevice({kNeuron, index}).index(); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index_of(index)); }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* memory = new PinnedAllocator;
    return memory;
  }

  bool isPinnedPtr(const void* data) const override {
    std::lock_guard guard(pinned_lock);
    return pinned.count(data);
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr data = allocator.allocate(size);
    const size_t kept = std::min(size, storage.nbytes());
    if (kept && !shapes_only) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

EXPORT void set_devices(int64_t count, int64_t by_default) { device_count = count, default_device = by_default; }

EXPORT int64_t get_device() { return current_device(); }

EXPORT void set_shapes_only(int64_t is_on) { shapes_only = is_on; }

}  // namespace localneuron
