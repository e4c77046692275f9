// Element types, scalars and tensors.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include <initializer_list>
#include <type_traits>
#include <vector>

namespace localneuron {
// Ends the operator with an error.
[[noreturn]] void fail(const char* format, ...);
uint16_t to_half(float value);
float from_half(uint16_t bits);
uint16_t to_bfloat16(float value);
float from_bfloat16(uint16_t bits);

template <uint16_t (*Narrow)(float), float (*Widen)(uint16_t)>
struct NarrowFloat {
    uint16_t x;
    NarrowFloat() = default;
    NarrowFloat(float value) : x(Narrow(value)) {}
    operator float() const { return Widen(x); }
    NarrowFloat& operator+=(float other) { return *this = float(*this) + other; }
    NarrowFloat& operator-=(float other) { return *this = float(*this) - other; }
    NarrowFloat& operator*=(float other) { return *this = float(*this) * other; }
    NarrowFloat& operator/=(float other) { return *this = float(*this) / other; }
};
}  // namespace localneuron

namespace torch {
using Half = localneuron::NarrowFloat<localneuron::to_half, localneuron::from_half>;
using BFloat16 = localneuron::NarrowFloat<localneuron::to_bfloat16, localneuron::from_bfloat16>;

// In the order of `ELEMENT_TYPES` in library.py.
enum class ScalarType { Byte, Char, Short, Int, Long, Half, BFloat16, Float };
using Dtype = ScalarType;
constexpr auto kByte = Dtype::Byte, kChar = Dtype::Char, kShort = Dtype::Short, kInt = Dtype::Int,
               kLong = Dtype::Long, kHalf = Dtype::Half, kBFloat16 = Dtype::BFloat16, kFloat = Dtype::Float;
constexpr auto kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong, kFloat16 = kHalf,
               kFloat32 = kFloat;
size_t elementSize(Dtype type);

struct TensorOptions {
    Dtype type;
    TensorOptions(Dtype type = kFloat) : type(type) {}
    TensorOptions dtype(Dtype other) const { return other; }
    Dtype dtype() const { return type; }
};
inline TensorOptions dtype(Dtype type) { return type; }

class Scalar {
public:
    template <typename T, typename = std::enable_if_t<std::is_convertible<T, double>::value>>
    Scalar(T value) : real_(double(value)), integer_(0), is_integral_(std::is_integral<T>::value) {
        if constexpr (std::is_integral<T>::value) integer_ = value;
    }
    template <typename T>
    T to() const { return is_integral_ ? T(integer_) : T(real_); }
    double toDouble() const { return real_; }
    float toFloat() const { return float(real_); }
    int toInt() const { return to<int>(); }
    int64_t toLong() const { return to<int64_t>(); }
    bool toBool() const { return real_ != 0; }
    bool isIntegral(bool = true) const { return is_integral_; }
    bool isFloatingPoint() const { return !is_integral_; }

private:
    double real_;
    int64_t integer_;
    bool is_integral_;
};

struct IntArrayRef : std::vector<int64_t> {
    using std::vector<int64_t>::vector;
    IntArrayRef(const std::vector<int64_t>& sizes) : std::vector<int64_t>(sizes) {}
    IntArrayRef(int64_t size) : std::vector<int64_t>(1, size) {}
    IntArrayRef(const int64_t* sizes, size_t count) : std::vector<int64_t>(sizes, sizes + count) {}
    std::vector<int64_t> vec() const { return *this; }
    bool equals(const IntArrayRef& other) const { return *this == other; }
};

struct CoherencyEnforcer {
    enum Policy { COHERENT, INCOHERENT_VERBOSE, INCOHERENT_QUIET };
};

template <typename T, size_t N, bool read_only = false>
class TensorAccessor;
template <typename T>
class TensorReadStreamAccessor;
template <typename T>
class TensorWriteStreamAccessor;
template <bool read_only>
class TensorTcmAccessor;

// Copies share their elements.
class Tensor {
public:
    enum Use { READ, WRITE, READ_STREAM, WRITE_STREAM };
    struct Storage {
        IntArrayRef sizes, strides;
        Dtype type;
        int64_t count;
        char* bytes;  // Null in a shape function.
        bool is_owned;
        CoherencyEnforcer::Policy policy;
        int references, uses[4];
    };

    Tensor() = default;
    // With null `bytes`, it has memory of its own.
    Tensor(const IntArrayRef& sizes, Dtype type, void* bytes = nullptr);
    Tensor(const Tensor& other);
    Tensor& operator=(const Tensor& other);
    ~Tensor();

    bool defined() const { return storage_; }
    int64_t numel() const { return storage().count; }
    int64_t dim() const { return storage().sizes.size(); }
    int64_t ndimension() const { return dim(); }
    const IntArrayRef& sizes() const { return storage().sizes; }
    const IntArrayRef& strides() const { return storage().strides; }
    int64_t size(int64_t dimension) const { return sizes()[wrapped(dimension)]; }
    int64_t stride(int64_t dimension) const { return strides()[wrapped(dimension)]; }
    Dtype scalar_type() const { return storage().type; }
    Dtype dtype() const { return scalar_type(); }
    TensorOptions options() const { return scalar_type(); }
    size_t element_size() const { return elementSize(scalar_type()); }
    size_t nbytes() const { return numel() * element_size(); }
    bool is_contiguous() const { return true; }
    Tensor& fill_(const Scalar& value) const;

    CoherencyEnforcer::Policy get_accessor_coherence_policy() const { return storage().policy; }
    void set_accessor_coherence_policy(CoherencyEnforcer::Policy policy) const { storage().policy = policy; }

    template <typename T, size_t N>
    TensorAccessor<T, N, true> accessor() const& { return {*this}; }
    template <typename T, size_t N>
    TensorAccessor<T, N, false> accessor() & { return {*this}; }
    template <typename T>
    TensorReadStreamAccessor<T> read_stream_accessor() const& { return {*this}; }
    template <typename T>
    TensorWriteStreamAccessor<T> write_stream_accessor() & { return {*this}; }
    TensorTcmAccessor<true> tcm_accessor() const&;
    TensorTcmAccessor<false> tcm_accessor() &;

    // The rest is not the device's.
    Storage& storage() const;
    char* elements(size_t itemsize, bool are_floats) const;
    template <typename T>
    T* elements() const { return reinterpret_cast<T*>(elements(sizeof(T), !std::is_integral<T>::value)); }
    Scalar get(int64_t position) const;
    void set(int64_t position, const Scalar& value) const;

private:
    size_t wrapped(int64_t dimension) const;
    Storage* storage_ = nullptr;
};
}  // namespace torch

#define TORCH_CHECK(condition, ...) \
    ((condition) ? (void)0 : ::localneuron::fail("%s:%d: Expected %s to be true", __FILE__, __LINE__, #condition))
