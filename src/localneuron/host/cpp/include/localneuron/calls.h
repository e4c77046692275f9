// Register functions, and call them with the arguments that Python passes.
#pragma once
#include <utility>

#include "torch/torch.h"

namespace localneuron {
// As `_Value` in library.py.
struct Value {
    int64_t kind, type, rank, sizes[8];
    void* bytes;
    double real;
    int64_t integer;
};
enum { TENSOR, REAL, INTEGER };

template <typename T>
struct Parameter {
    static_assert(sizeof(T) == 0, "a custom operator takes only torch::Tensor, torch::Scalar, double and int64_t");
};
template <>
struct Parameter<torch::Tensor> {
    static constexpr char letter = 'T';
    static torch::Tensor of(const Value& value);
};
template <>
struct Parameter<torch::Scalar> {
    static constexpr char letter = 'S';
    static torch::Scalar of(const Value& x) { return x.kind == REAL ? torch::Scalar(x.real) : torch::Scalar(x.integer); }
};
template <>
struct Parameter<double> {
    static constexpr char letter = 'd';
    static double of(const Value& value) { return value.real; }
};
template <>
struct Parameter<int64_t> {
    static constexpr char letter = 'i';
    static int64_t of(const Value& value) { return value.integer; }
};

struct Callable {
    const char* signature;
    void (*function)();
    torch::Tensor (*call)(void (*function)(), const Value* values);
};

template <typename Result, typename... Parameters, size_t... positions>
torch::Tensor unpacked(Result (*function)(Parameters...), const Value* values, std::index_sequence<positions...>) {
    return [&](std::decay_t<Parameters>... arguments) {
        return function(arguments...);
    }(Parameter<std::decay_t<Parameters>>::of(values[positions])...);
}

template <typename Result, typename... Parameters>
Callable callable(Result (*function)(Parameters...)) {
    static_assert(std::is_same<std::decay_t<Result>, torch::Tensor>::value, "a custom operator returns one torch::Tensor");
    static const char signature[] = {Parameter<std::decay_t<Parameters>>::letter..., 0};
    return {signature, reinterpret_cast<void (*)()>(function), [](void (*erased)(), const Value* values) {
                return unpacked(reinterpret_cast<Result (*)(Parameters...)>(erased), values,
                                std::index_sequence_for<Parameters...>());
            }};
}

bool add_kernel(const char* name, Callable kernel);

class Library {
public:
    Library(const char* name, void (*define)(Library&)) : name_(name) { define(*this); }
    template <typename Function>
    Library& def(const char* name, Function shape, const char* kernel) { return add(name, callable(shape), kernel); }

private:
    Library& add(const char* name, Callable shape, const char* kernel);
    const char* name_;
};
}  // namespace localneuron
