// What the parts of the backend share: the current device, and the way to call back into Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/utils/torch_dispatch_mode.h>

#include <atomic>

// A function that `backend.py` calls through ctypes. None of them throws or calls Python.
#define EXPORT extern "C" __attribute__((visibility("default")))

namespace localneuron {

using torch::jit::Stack;

constexpr auto kNeuron = c10::DeviceType::PrivateUse1;
constexpr auto kNeuronKey = c10::DispatchKey::PrivateUse1;
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);
constexpr int kMaxDevices = 128;

inline std::atomic<int> device_count{1}, default_device{0};
inline std::atomic<bool> shapes_only{false};
inline thread_local int chosen_device = -1;

inline c10::DeviceIndex current_device() { return chosen_device < 0 ? default_device.load() : chosen_device; }

inline c10::DeviceIndex index_of(c10::DeviceIndex index) { return index < 0 ? current_device() : index; }

// Call a kernel that is written in Python. The program's dispatch modes must not see the call.
inline void call_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  torch::torch_dispatch_mode::StashTorchDispatchStackGuard without_modes;
  op.redispatchBoxed(keys, stack);
}

inline void call_back(const char* name, Stack arguments) {
  call_python(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), kCpuKeys, &arguments);
}

}  // namespace localneuron
