// Register the `neuron` device with PyTorch. This is the part that PyTorch lets only C++ supply.

#include <ATen/native/DispatchStub.h>
#include <torch/library.h>

#include "autocast.h"
#include "device.h"

// As in ATen/native/transformers/attention.h and ATen/ops, which would add seconds to the build.
namespace at::native {
using fused_sdp_choice_fn = int64_t (*)(const Tensor&, const Tensor&, const Tensor&, const std::optional<Tensor>&,
                                        double, bool, std::optional<double>, bool);
DECLARE_DISPATCH(fused_sdp_choice_fn, _fused_sdp_choice_stub)
TORCH_API int64_t _fused_sdp_choice_cpp(const Tensor&, const Tensor&, const Tensor&, const std::optional<Tensor>&,
                                        double, bool, std::optional<double>, bool);
}  // namespace at::native

namespace localneuron {

template <c10::BoxedKernel::BoxedKernelFunction* function>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

// Registrations last as long as their library, so none is ever destroyed.
torch::Library& library(const char* name, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
}

EXPORT void register_device() {
  c10::impl::DeviceGuardImplRegistrar(kNeuron, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kNeuron, &allocator);
  // Attention is one operator, which keeps no matrix of scores for the backward pass.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::native::_fused_sdp_choice_cpp);
  library("_", kNeuronKey).fallback(boxed<compute>());
  library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  library("aten", kNeuronKey).impl("empty.memory_format", boxed<empty>()).impl("empty_strided", boxed<empty>());
  for (const auto key : {kNeuronKey, c10::DispatchKey::AutogradPrivateUse1})
    library("aten", key).impl("_has_compatible_shallow_copy_type", boxed<can_assign_data>());
  library("localneuron_device", c10::DispatchKey::CPU).impl("host_view", boxed<host_view_kernel>()).impl("adopt", boxed<adopt_kernel>());
}

// Give an ATen operator one of our kernels, which are in the order of `backend.Kernel`.
EXPORT void register_kernel(const char* name, int64_t kernel) {
  static auto &plain = library("aten", kNeuronKey), &casting = library("aten", c10::DispatchKey::AutocastPrivateUse1);
  constexpr torch::CppFunction (*kKernels[])() = {
      boxed<compute>, boxed<change_metadata>, boxed<autocast<Cast::kLower>>, boxed<autocast<Cast::kFloat32>>,
      boxed<autocast<Cast::kFloat32Result>>, boxed<autocast<Cast::kWidest>>};
  (kernel < 2 ? plain : casting).impl(name, kKernels[kernel]());
}

}  // namespace localneuron
