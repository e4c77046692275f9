// The kernel of every operator that computes. It looks the call's signature up, and runs PyTorch's CPU kernel on
// the tensors' own memory. A signature that is new, or that needs more than that, goes to `eager.py`.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include <unordered_map>

#include "allocator.h"

namespace localneuron {

// No tensor has this key, so only `call_python` reaches the fallback that `eager.py` registers for it.
constexpr c10::DispatchKeySet kPythonKeys(c10::DispatchKey::TESTING_ONLY_GenericWrapper);

inline bool is_on_device(const at::Tensor& tensor) { return tensor.defined() && tensor.device().type() == kNeuron; }

inline at::Tensor laid_out_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  if (model.is_conj()) tensor._set_conj(true);
  if (model.is_neg()) tensor._set_neg(true);
  return tensor;
}

// A CPU tensor on the same memory.
inline at::Tensor host_view(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const auto* allocation = storage.data_ptr().cast_context<Allocation>(&Allocation::release);
  TORCH_CHECK(storage.data() || !tensor.numel(), "The tensor has a non-zero number of elements, but its data is "
              "not allocated: its storage has been resized to 0, or belongs to a tensor subclass");
  auto host = allocation ? allocation->host : host_storage(storage.nbytes(), {storage.mutable_data(), c10::kCPU});
  return laid_out_like(tensor, std::move(host), c10::DispatchKey::CPU);
}

inline c10::Storage adopted(const c10::Storage& host, c10::DeviceIndex device) {
  auto data = on_device(host, device, take_block(device, host.nbytes()));
  return {c10::Storage::use_byte_size_t(), host.nbytes(), std::move(data), &allocator, true};
}

template <class Function>
void map_tensors(c10::IValue& value, const Function& function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i)
      if (const c10::IValue item = list.get(i); item.isTensor()) list.set(i, function(item.toTensor()));
    value = std::move(list);
  }
}

inline void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  struct Operand {
    at::Tensor tensor, host;
    bool is_written;
  };
  const auto& declared = op.schema().arguments();
  const size_t first = stack->size() - declared.size();
  c10::SmallVector<Operand, 8> operands;
  c10::DeviceIndex device = current_device();
  for (size_t i = 0; i < declared.size(); ++i) {
    c10::IValue& value = (*stack)[first + i];
    const bool is_written = declared[i].alias_info() && declared[i].alias_info()->isWrite();
    if (value.isDevice() && value.toDevice().type() == kNeuron) {
      device = index_of(value.toDevice().index());
      value = c10::Device(c10::kCPU);
    }
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (!is_on_device(tensor)) return tensor;
      device = tensor.device().index();
      // Some kernels ask whether two arguments are one tensor, as in `x.add_(x)`. Long lists are not searched.
      for (size_t j = 0; j < std::min<size_t>(operands.size(), 8); ++j)
        if (operands[j].tensor.is_same(tensor)) return operands[j].is_written |= is_written, operands[j].host;
      return operands.emplace_back(Operand{tensor, host_view(tensor), is_written}).host;
    });
  }
  {
    const c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                   c10::autocast_dispatch_keyset);
    op.redispatchBoxed(kCpuKeys, stack);
  }
  for (const auto& [tensor, host, is_written] : operands) {
    if (!is_written) continue;
    // The kernel may have resized an `out=` argument.
    const c10::Storage &storage = tensor.storage(), &bytes = host.storage();
    if (storage.data() != bytes.data()) {
      storage.set_data_ptr_noswap(on_device(bytes, device, take_block(device, bytes.nbytes())));
      storage.set_nbytes(bytes.nbytes());
    }
    if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  for (size_t i = first; i < stack->size(); ++i) {
    const auto* alias = op.schema().returns()[i - first].alias_info();
    const bool is_argument = alias && alias->isWrite();
    map_tensors((*stack)[i], [&](const at::Tensor& result) {
      if (!result.defined()) return result;
      TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == c10::kStrided && !result.is_quantized() && !result.is_nested(),
                                  "Could not run '", op.schema().name(), "' with arguments from the 'neuron' "
                                  "backend, which holds no sparse, quantized or nested tensors");
      if (result.storage().use_count() > 1)
        for (const auto& [tensor, host, is_written] : operands) {
          if (is_argument ? host.is_same(result) : host.storage().is_alias_of(result.storage()))
            return is_argument ? tensor : laid_out_like(result, tensor.storage(), kNeuronKey);
        }
      return is_argument ? result : laid_out_like(result, adopted(result.storage(), device), kNeuronKey);
    });
  }
}

// Signatures

struct Signature {
  int64_t number, calls = 0;  // The calls since `take_calls`, other than those that went to Python.
  bool runs_on_host = false;
};

inline struct Signatures {
  std::mutex lock;
  std::unordered_map<const void*, uint64_t> numbers_of;  // For each operator, a bit for each `Scalar` argument.
  std::unordered_map<std::string, Signature> by_key;
  std::unordered_map<int64_t, Signature*> by_number;
  std::vector<Signature*> called;
  int64_t next = 0;
}& signatures = *new Signatures;

inline std::atomic<bool> is_watched{false};
inline thread_local int64_t pending = -1;
inline thread_local bool goes_to_host = false;

// Python numbers are inputs of an operator's graph. Only `arange` and `range` take their shape from them.
inline uint64_t number_arguments(const c10::FunctionSchema& schema) {
  uint64_t bits = 0;
  if (schema.name() == "aten::arange" || schema.name() == "aten::range") return bits;
  for (size_t i = 0; i < std::min<size_t>(schema.arguments().size(), 64); ++i) {
    c10::TypePtr type = schema.arguments()[i].type();
    while (type->containedTypeSize() == 1) type = type->containedType(0);
    bits |= uint64_t{type->kind() == c10::TypeKind::NumberType || type->kind() == c10::TypeKind::FloatType} << i;
  }
  return bits;
}

template <class T>
void append(std::string& key, T value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof value);
}

inline void describe(std::string& key, const c10::IValue& value, bool is_number) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    key += tensor.defined() ? 'T' : 'N';
    if (!tensor.defined()) return;
    append(key, tensor.device());
    append(key, tensor.scalar_type());
    key += char(tensor.dim() * 2 + tensor.unsafeGetTensorImpl()->is_wrapped_number());
    if (tensor.layout() != c10::kStrided) return;
    for (const auto dims : {tensor.sizes(), tensor.strides()})
      key.append(reinterpret_cast<const char*>(dims.data()), dims.size() * sizeof(int64_t));
  } else if (value.isInt()) {
    key += 'I';
    if (!is_number) append(key, value.toInt());
  } else if (value.isDouble()) {
    key += 'D';
    if (!is_number) append(key, value.toDouble());
  } else if (value.isBool()) {
    key += value.toBool() ? 'Y' : 'F';
  } else if (value.isList()) {
    key += '[';
    for (const c10::IValue& item : value.toListRef()) describe(key, item, is_number);
    key += ']';
  } else if (value.isString()) {
    key.append(1, 'S').append(value.toStringRef()) += '\0';
  } else if (value.isDevice()) {
    key += 'V';
    append(key, c10::Device(value.toDevice().type(), index_of(value.toDevice().index())));
  } else {
    key += value.isNone() ? 'N' : 'O';
  }
}

// Count the call and return true, or else set `pending` to the number of its signature.
inline bool is_known(const c10::FunctionSchema& schema, const Stack& stack) {
  thread_local std::string key;
  key.clear();
  append(key, &schema);
  append(key, c10::get_default_dtype_as_scalartype());
  std::lock_guard guard(signatures.lock);
  const auto [numbers, is_new_operator] = signatures.numbers_of.try_emplace(&schema);
  if (is_new_operator) numbers->second = number_arguments(schema);
  const size_t count = schema.arguments().size();
  for (size_t i = 0; i < count; ++i) describe(key, stack[stack.size() - count + i], i < 64 && numbers->second >> i & 1);
  const auto [found, is_new] = signatures.by_key.try_emplace(key, Signature{signatures.next});
  Signature& signature = found->second;
  if (is_new) signatures.by_number[signatures.next++] = &signature;
  pending = signature.number;
  if (!signature.runs_on_host || is_watched) return false;
  if (!signature.calls++) signatures.called.push_back(&signature);
  return true;
}

inline void compute(const c10::OperatorHandle& op, Stack* stack) {
  if (std::exchange(goes_to_host, false) || is_known(op.schema(), *stack)) return run_on_host(op, stack);
  call_python(op, kPythonKeys, stack);
}

// The kernel of an operator that changes only sizes, strides or storage, for which the CPU's suits any device.
inline void change_metadata(const c10::OperatorHandle& op, Stack* stack) {
  const c10::DeviceGuard guard((*stack)[stack->size() - op.schema().arguments().size()].toTensor().device());
  op.redispatchBoxed(kCpuKeys, stack);
}

// The kernel of `empty` and of `empty_strided`, whose second argument is the strides.
inline void empty(const c10::OperatorHandle&, Stack* stack) {
  const auto given = torch::jit::last(*stack, 6);
  const bool has_strides = given[1].isList();
  const auto options = given.slice(has_strides ? 2 : 1);
  const auto dtype = c10::dtype_or_default(options[0].toOptional<c10::ScalarType>());
  TORCH_CHECK(!options[3].toOptional<bool>().value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard guard(options[2].toOptional<c10::Device>());
  const c10::DispatchKeySet keys(kNeuronKey);
  const auto size = given[0].toDimVector();
  at::Tensor result = has_strides ? at::detail::empty_strided_generic(size, given[1].toDimVector(), &allocator, keys, dtype)
                                  : at::detail::empty_generic(size, &allocator, keys, dtype, given[5].toOptional<c10::MemoryFormat>());
  torch::jit::drop(*stack, 6);
  stack->emplace_back(std::move(result));
}

// Let `x.data = y` move a dense tensor between the CPU and the device. `Module.to` then keeps each parameter,
// so tied weights stay tied.
inline void can_assign_data(const c10::OperatorHandle&, Stack* stack) {
  const at::Tensor data = torch::jit::pop(*stack).toTensor(), self = stack->back().toTensor();
  const auto is_dense = [](const at::Tensor& x) { return x.key_set().has(c10::DispatchKey::Dense) && (x.is_cpu() || is_on_device(x)); };
  stack->back() = (is_dense(self) && is_dense(data)) || self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(data.key_set());
}

inline void host_view_kernel(const c10::OperatorHandle&, Stack* stack) { stack->back() = host_view(stack->back().toTensor()); }

inline void adopt_kernel(const c10::OperatorHandle&, Stack* stack) {
  const auto device = index_of(torch::jit::pop(*stack).toInt());
  const at::Tensor host = stack->back().toTensor();
  stack->back() = laid_out_like(host, adopted(host.storage(), device), kNeuronKey);
}

EXPORT int64_t pending_signature() { return pending; }

EXPORT void send_next_call_to_host(int64_t is_sent) { goes_to_host = is_sent; }

EXPORT void watch_calls(int64_t is_on) { is_watched = is_on; }

EXPORT void run_on_host_from_now(int64_t number) {
  std::lock_guard guard(signatures.lock);
  if (const auto found = signatures.by_number.find(number); found != signatures.by_number.end())
    found->second->runs_on_host = true;
}

EXPORT void forget_signatures() {
  std::lock_guard guard(signatures.lock);
  signatures.called.clear(), signatures.by_number.clear(), signatures.by_key.clear();
}

EXPORT int64_t take_calls(int64_t* rows, int64_t room) {
  std::lock_guard guard(signatures.lock);
  const int64_t count = signatures.called.size();
  if (count > room) return count;
  for (Signature* signature : signatures.called) *rows++ = signature->number, *rows++ = std::exchange(signature->calls, 0);
  signatures.called.clear();
  return count;
}

}  // namespace localneuron
