// The three ways to a tensor's elements. What is undefined behaviour on the device is an error here.
#pragma once
#include <string.h>

#include "localneuron/tensor.h"

namespace localneuron {
// Counts as a use of a tensor for as long as it is open, under the tensor's coherence policy.
class Hold {
public:
    Hold(const torch::Tensor& tensor, torch::Tensor::Use use);
    Hold(const Hold& other);
    Hold& operator=(const Hold&) = delete;
    ~Hold() { close(); }
    void close();
    bool is_open() const { return tensor_.defined(); }

private:
    torch::Tensor tensor_;
    torch::Tensor::Use use_;
    void* cache_ = nullptr;  // A stream's share of TCM.
};

void check_transfer(const torch::Tensor& tensor, const void* tcm, size_t offset, size_t count);

template <typename T, size_t N, bool read_only>
class Rows {
public:
    Rows(T* data, const int64_t* sizes, const int64_t* strides) : data_(data), sizes_(sizes), strides_(strides) {}
    int64_t size(int64_t dimension) const { return sizes_[dimension]; }
    int64_t stride(int64_t dimension) const { return strides_[dimension]; }
    decltype(auto) operator[](int64_t index) const {
        if (index < 0 || index >= *sizes_)
            fail("index %lld is out of bounds for a dimension of size %lld", (long long)index, (long long)*sizes_);
        if constexpr (N > 1) return Rows<T, N - 1, read_only>(data_ + index * *strides_, sizes_ + 1, strides_ + 1);
        else if constexpr (read_only) return static_cast<const T&>(data_[index]);
        else return static_cast<T&>(data_[index]);
    }

private:
    T* data_;
    const int64_t *sizes_, *strides_;
};

template <typename T>
class Stream {
public:
    Stream(const torch::Tensor& tensor, torch::Tensor::Use use)
        : hold_(tensor, use), next_(tensor.elements<T>()), end_(next_ + tensor.numel()) {}
    int close() { return hold_.close(), 0; }

protected:
    T& advance() {
        if (!hold_.is_open() || next_ == end_) fail("a stream accessor is used past its end, or after close()");
        return *next_++;
    }

private:
    Hold hold_;
    T *next_, *end_;
};
}  // namespace localneuron

namespace torch {
template <typename T, size_t N, bool read_only>
class TensorAccessor : public localneuron::Rows<T, N, read_only> {
public:
    TensorAccessor(const Tensor& tensor)
        : localneuron::Rows<T, N, read_only>(tensor.elements<T>(), tensor.sizes().data(), tensor.strides().data()),
          hold_(tensor, read_only ? Tensor::READ : Tensor::WRITE) {
        if (tensor.dim() != N)
            localneuron::fail("TensorAccessor expected %d dims but tensor has %d", int(N), int(tensor.dim()));
    }

private:
    localneuron::Hold hold_;
};

template <typename T>
class TensorReadStreamAccessor : public localneuron::Stream<T> {
public:
    TensorReadStreamAccessor(const Tensor& tensor) : localneuron::Stream<T>(tensor, Tensor::READ_STREAM) {}
    T read() { return this->advance(); }
};

template <typename T>
class TensorWriteStreamAccessor : public localneuron::Stream<T> {
public:
    TensorWriteStreamAccessor(const Tensor& tensor) : localneuron::Stream<T>(tensor, Tensor::WRITE_STREAM) {}
    void write(T value) { this->advance() = value; }
};

template <bool read_only>
class TensorTcmAccessor {
public:
    TensorTcmAccessor(const Tensor& tensor) : tensor_(tensor) {}
    template <typename T>
    void tensor_to_tcm(T* tcm, size_t offset, size_t count) const {
        localneuron::check_transfer(tensor_, tcm, offset, count);
        memcpy(tcm, tensor_.elements<T>() + offset, count * sizeof(T));
    }
    template <typename T>
    void tcm_to_tensor(T* tcm, size_t offset, size_t count) const {
        static_assert(!read_only, "the TCM accessor of a const tensor cannot write to it");
        localneuron::check_transfer(tensor_, tcm, offset, count);
        memcpy(tensor_.elements<T>() + offset, tcm, count * sizeof(T));
    }

private:
    Tensor tensor_;
};

inline TensorTcmAccessor<true> Tensor::tcm_accessor() const& { return {*this}; }
inline TensorTcmAccessor<false> Tensor::tcm_accessor() & { return {*this}; }

namespace neuron {
// Null once the pool of 16 KB has no such room.
void* tcm_malloc(size_t nbytes);
void tcm_free(void* pointer);
}  // namespace neuron
}  // namespace torch
