// The kernels of `torch.autocast("neuron")`. `autocast.py` says which operator gets which.
#pragma once

#include "operators.h"

// Their header includes all of ATen, which would double the time to build.
namespace at::autocast {
TORCH_API Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
TORCH_API ScalarType get_autocast_dtype(DeviceType);
}  // namespace at::autocast

namespace localneuron {

enum class Cast { kLower, kFloat32, kFloat32Result, kWidest };

inline bool is_cast(const at::Tensor& tensor) {
  return is_on_device(tensor) && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

template <Cast policy>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const auto first = stack->end() - op.schema().arguments().size();
  auto dtype = policy == Cast::kFloat32 ? at::kFloat : at::autocast::get_autocast_dtype(kNeuron);
  if (policy == Cast::kFloat32Result) {
    c10::IValue& result_type = first[*op.schema().argumentIndexWithName("dtype")];
    if (result_type.isNone() && is_cast(first->toTensor())) result_type = at::kFloat;
    return op.callBoxed(stack);
  }
  if (policy == Cast::kWidest)
    for (auto value = first; value != stack->end(); ++value)
      map_tensors(*value, [&](const at::Tensor& tensor) {
        if (is_cast(tensor)) dtype = c10::promoteTypes(dtype, tensor.scalar_type());
        return tensor;
      });
  for (auto value = first; value != stack->end(); ++value)
    map_tensors(*value, [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kNeuron); });
  op.callBoxed(stack);
}

}  // namespace localneuron
