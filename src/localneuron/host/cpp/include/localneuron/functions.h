// Factories and elementwise functions. None broadcasts.
#pragma once
#include <math.h>

#include "localneuron/tensor.h"

namespace localneuron {
// A tensor, or a number that stands for one.
struct Operand {
    torch::Tensor tensor;
    torch::Scalar number = 0;
    Operand(const torch::Tensor& tensor) : tensor(tensor) {}
    Operand(const torch::Scalar& number) : number(number) {}
    template <typename T, typename = std::enable_if_t<std::is_convertible<T, double>::value>>
    Operand(T number) : number(number) {}
};

enum class Kind { EXACT, REAL, BITS };  // On integers, `REAL` gives floats. `BITS` takes nothing else.
struct Function {
    Kind kind;
    double (*real)(double x, double y, double z);
    int64_t (*whole)(int64_t x, int64_t y, int64_t z);
};
torch::Tensor& map(torch::Tensor& result, const Function& function, Operand x, Operand y = 0, Operand z = 0);
}  // namespace localneuron

namespace torch {
inline Tensor empty(const IntArrayRef& size, TensorOptions options) { return Tensor(size, options.dtype()); }
inline Tensor full(const IntArrayRef& size, const Scalar& value, TensorOptions options) {
    return empty(size, options).fill_(value);
}
inline Tensor zeros(const IntArrayRef& size, TensorOptions options) { return full(size, 0, options); }
inline Tensor ones(const IntArrayRef& size, TensorOptions options) { return full(size, 1, options); }
Tensor eye(int64_t n, int64_t m, TensorOptions options);

#define LOCALNEURON_LIST(...) __VA_ARGS__
#define LOCALNEURON_FUNCTION(name, parameters, arguments, kind, real, whole)                                     \
    inline Tensor& name##_out(Tensor& result, LOCALNEURON_LIST parameters) {                                     \
        const localneuron::Function function{                                                                    \
            localneuron::Kind::kind,                                                                             \
            [](double x, double y, double z) -> double { return (void)x, (void)y, (void)z, real; },              \
            [](int64_t x, int64_t y, int64_t z) -> int64_t { return (void)x, (void)y, (void)z, whole; }};        \
        return localneuron::map(result, function, LOCALNEURON_LIST arguments);                                   \
    }                                                                                                            \
    inline Tensor name(LOCALNEURON_LIST parameters) {                                                            \
        Tensor result;                                                                                           \
        return name##_out(result, LOCALNEURON_LIST arguments);                                                   \
    }
#define LOCALNEURON_UNARY(name, kind, real, whole) LOCALNEURON_FUNCTION(name, (const Tensor& a), (a), kind, real, whole)
#define LOCALNEURON_BINARY(name, kind, real, whole) \
    LOCALNEURON_FUNCTION(name, (localneuron::Operand a, localneuron::Operand b), (a, b), kind, real, whole)
#define LOCALNEURON_SCALED(name, formula)                                                                    \
    LOCALNEURON_FUNCTION(name, (const Tensor& a, localneuron::Operand b, const Scalar& alpha = 1), (a, b, alpha), \
                         EXACT, formula, formula)

LOCALNEURON_UNARY(abs, EXACT, ::fabs(x), x < 0 ? -x : x)
LOCALNEURON_UNARY(ceil, EXACT, ::ceil(x), x)
LOCALNEURON_UNARY(floor, EXACT, ::floor(x), x)
LOCALNEURON_UNARY(sin, REAL, ::sin(x), 0)
LOCALNEURON_UNARY(cos, REAL, ::cos(x), 0)
LOCALNEURON_UNARY(tan, REAL, ::tan(x), 0)
LOCALNEURON_UNARY(log, REAL, ::log(x), 0)
LOCALNEURON_UNARY(log2, REAL, ::log2(x), 0)
LOCALNEURON_UNARY(log10, REAL, ::log10(x), 0)
LOCALNEURON_UNARY(exp, REAL, ::exp(x), 0)
LOCALNEURON_UNARY(bitwise_not, BITS, 0, ~x)
LOCALNEURON_BINARY(pow, EXACT, ::pow(x, y), ::llround(::pow(double(x), double(y))))
LOCALNEURON_BINARY(mul, EXACT, x * y, x * y)
LOCALNEURON_BINARY(div, REAL, x / y, 0)
LOCALNEURON_BINARY(bitwise_and, BITS, 0, x & y)
LOCALNEURON_BINARY(bitwise_or, BITS, 0, x | y)
LOCALNEURON_SCALED(add, x + z * y)
LOCALNEURON_SCALED(sub, x - z * y)
LOCALNEURON_FUNCTION(clamp, (const Tensor& a, const Scalar& low, const Scalar& high), (a, low, high), EXACT,
                     x < y ? y : x > z ? z : x, x < y ? y : x > z ? z : x)
}  // namespace torch
