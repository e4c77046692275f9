// The caching allocator. Its blocks and segments only count device memory; a tensor's bytes are a CPU storage.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <set>

#include "common.h"

namespace localneuron {

using c10::CachingDeviceAllocator::DeviceStats;

// In the order of `allocator.Sizes`.
inline struct Sizes {
  int64_t pool_boundary, small_segment, medium_segment, medium_threshold, alignment, smallest, divisions, max_split;
} sizes;

inline int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

inline int64_t block_size(int64_t size) {
  if (size <= sizes.smallest) return sizes.smallest;
  if (size >= sizes.medium_threshold) return size;
  const int64_t power = int64_t{1} << (63 - __builtin_clzll(size));
  return round_up(size, std::max<int64_t>(power / sizes.divisions, 1));
}

inline int64_t segment_size(int64_t size) {
  if (size < sizes.pool_boundary) return std::max(sizes.small_segment, block_size(size));
  if (size < sizes.medium_threshold) return std::max(sizes.medium_segment, block_size(size));
  return round_up(size, sizes.alignment);
}

struct Block {
  int64_t size, requested, segment;  // A free block has nothing requested. A segment is known by its address.
  bool is_small;
};

// The segments of one device. Callers hold `pools_lock`.
struct Pool {
  std::map<int64_t, Block> blocks;                 // By address.
  std::set<std::pair<int64_t, int64_t>> free[2];  // Sizes and addresses, by `is_small`.
  DeviceStats stats;
  int64_t next_segment = int64_t{1} << 32;

  static void count(c10::CachingAllocator::StatArray& stat, bool is_small, int64_t change) {
    for (int pool : {0, is_small ? 1 : 2}) change > 0 ? stat[pool].increase(change) : stat[pool].decrease(-change);
  }

  void count_block(const Block& block, int sign) {
    count(stats.allocation, block.is_small, sign);
    count(stats.active, block.is_small, sign);
    count(stats.allocated_bytes, block.is_small, sign * block_size(block.requested));
    count(stats.active_bytes, block.is_small, sign * block.requested);
    count(stats.requested_bytes, block.is_small, sign * block.requested);
  }

  void count_segment(const Block& block, int sign) {
    count(stats.segment, block.is_small, sign);
    count(stats.reserved_bytes, block.is_small, sign * block.size);
    ++(sign > 0 ? stats.num_device_alloc : stats.num_device_free);
  }

  void put(int64_t address, const Block& block) {
    blocks[address] = block;
    free[block.is_small].emplace(block.size, address);
  }

  // Return the address of the best fit, or 0 if no segment has room.
  int64_t take(int64_t requested) {
    const int64_t size = block_size(requested);
    auto& candidates = free[requested < sizes.pool_boundary];
    const auto found = candidates.lower_bound({size, 0});
    if (found == candidates.end()) return 0;
    const auto [available, address] = *found;
    const bool is_oversize = available >= sizes.max_split;
    if (is_oversize && available > segment_size(requested)) return 0;
    candidates.erase(found);
    Block& block = blocks[address];
    if (!is_oversize && available - size >= sizes.smallest) {
      put(address + size, {available - size, 0, block.segment, block.is_small});
      block.size = size;
    }
    block.requested = requested;
    count_block(block, 1);
    return address;
  }

  void give_back(int64_t address) {
    Block block = blocks[address];
    count_block(block, -1);
    block.requested = 0;
    blocks.erase(address);
    const auto merge = [&](auto neighbour) {
      if (neighbour->second.requested || neighbour->second.segment != block.segment) return;
      free[block.is_small].erase({neighbour->second.size, neighbour->first});
      address = std::min(address, neighbour->first);
      block.size += neighbour->second.size;
      blocks.erase(neighbour);
    };
    if (auto after = blocks.lower_bound(address); after != blocks.end()) merge(after);
    if (auto after = blocks.lower_bound(address); after != blocks.begin()) merge(std::prev(after));
    put(address, block);
  }
};

// These outlive every tensor, so they are never destroyed.
inline auto& pools = *new std::array<Pool, kMaxDevices>;
inline auto& history = *new std::vector<std::array<int64_t, 3>>;  // Device, address and bytes, negative if freed.
inline std::mutex pools_lock;
inline std::atomic<bool> keeps_history{false};

struct Allocation {
  c10::Storage host;
  c10::DeviceIndex device;
  int64_t address;

  static void release(void* context) {
    const std::unique_ptr<Allocation> self(static_cast<Allocation*>(context));
    if (!self->address) return;
    std::lock_guard guard(pools_lock);
    Pool& pool = pools[self->device];
    if (keeps_history) history.push_back({self->device, self->address, -pool.blocks[self->address].requested});
    pool.give_back(self->address);
  }
};

inline int64_t take_block(c10::DeviceIndex device, int64_t size) {
  int64_t address = 0;
  while (size && !address) {
    {
      std::lock_guard guard(pools_lock);
      address = pools[device].take(size);
      if (address && keeps_history) history.push_back({device, address, size});
    }
    // Python books a segment in the ledger, or raises the device's error.
    if (!address) call_back("localneuron_device::reserve", {int64_t{device}, size, segment_size(size)});
  }
  if (address && keeps_history) call_back("localneuron_device::allocated", {});
  return address;
}

// Count a CPU storage as device memory.
inline c10::DataPtr on_device(c10::Storage host, c10::DeviceIndex device, int64_t address) {
  void* data = host.mutable_data();
  return {data, new Allocation{std::move(host), device, address}, &Allocation::release, {kNeuron, device}};
}

inline c10::Storage host_storage(size_t size, c10::DataPtr data) {
  return {c10::Storage::use_byte_size_t(), size, std::move(data), c10::GetCPUAllocator(), true};
}

// A dry run's memory is zeros, whose pages take no room because nothing touches them.
inline c10::DataPtr untouched(size_t size) {
  constexpr size_t kSmallestMapping = 1 << 16;
  if (size < kSmallestMapping) {
    c10::DataPtr data = c10::GetCPUAllocator()->allocate(size);
    if (size) std::memset(data.get(), 0, size);
    return data;
  }
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(pages != MAP_FAILED, "[localneuron] The host cannot map ", size, " bytes for a device tensor");
  return c10::InefficientStdFunctionContext::makeDataPtr(pages, [size](void* at) { munmap(at, size); }, c10::kCPU);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    const auto device = current_device();
    // The block comes first, so that a tensor too large for the device fails with the device's error.
    c10::DataPtr block = on_device(host_storage(0, {nullptr, c10::kCPU}), device, take_block(device, size));
    auto* allocation = static_cast<Allocation*>(block.get_context());
    auto host = host_storage(size, shapes_only ? untouched(size) : c10::GetCPUAllocator()->allocate(size));
    return on_device(std::move(host), device, std::exchange(allocation->address, 0));
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { call_back("localneuron_device::empty_cache", {}); }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard guard(pools_lock);
    return pools[index_of(device)].stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    std::lock_guard guard(pools_lock);
    DeviceStats& stats = pools[index_of(device)].stats;
    reset(stats, &c10::CachingAllocator::Stat::reset_accumulated);
    stats.num_alloc_retries = stats.num_ooms = stats.num_device_alloc = stats.num_device_free = 0;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard guard(pools_lock);
    reset(pools[index_of(device)].stats, &c10::CachingAllocator::Stat::reset_peak);
  }

  static void reset(DeviceStats& s, void (c10::CachingAllocator::Stat::*how)()) {
    for (auto* array : {&s.allocation, &s.segment, &s.active, &s.allocated_bytes, &s.reserved_bytes,
                        &s.active_bytes, &s.requested_bytes})
      for (auto& stat : *array) (stat.*how)();
  }
};

inline auto& allocator = *new DeviceAllocator;

EXPORT void set_sizes(const Sizes* given) { sizes = *given; }

EXPORT int64_t add_segment(int64_t device, int64_t requested, int64_t size) {
  std::lock_guard guard(pools_lock);
  Pool& pool = pools[device];
  const Block block{size, 0, std::exchange(pool.next_segment, pool.next_segment + size), requested < sizes.pool_boundary};
  pool.put(block.segment, block);
  pool.count_segment(block, 1);
  return block.segment;
}

// Remove a segment, unless a tensor is in it.
EXPORT int64_t drop_segment(int64_t device, int64_t address, int64_t size) {
  std::lock_guard guard(pools_lock);
  Pool& pool = pools[device];
  const auto found = pool.blocks.find(address);
  if (found == pool.blocks.end() || found->second.requested || found->second.size != size) return false;
  pool.free[found->second.is_small].erase({size, address});
  pool.count_segment(found->second, -1);
  pool.blocks.erase(found);
  return true;
}

EXPORT void count_shortage(int64_t device, int64_t is_final) {
  std::lock_guard guard(pools_lock);
  ++(is_final ? pools[device].stats.num_ooms : pools[device].stats.num_alloc_retries);
}

// The functions that list rows return how many there are, and write them only if all fit in `room` rows.

EXPORT int64_t list_blocks(int64_t* rows, int64_t room, int64_t device) {
  std::lock_guard guard(pools_lock);
  const int64_t count = pools[device].blocks.size();
  if (count <= room)
    for (const auto& [address, block] : pools[device].blocks)
      for (int64_t field : {address, block.size, block.requested, block.segment, int64_t{block.is_small}}) *rows++ = field;
  return count;
}

EXPORT void keep_history(int64_t is_kept) { keeps_history = is_kept; }

EXPORT int64_t take_history(int64_t* rows, int64_t room) {
  std::lock_guard guard(pools_lock);
  const int64_t count = history.size();
  if (count && count <= room) {
    std::memcpy(rows, history.data(), count * sizeof(history[0]));
    history.clear();
  }
  return count;
}

}  // namespace localneuron
