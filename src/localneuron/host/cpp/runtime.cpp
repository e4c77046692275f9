// What every library of custom operators links: tensors, TCM, printf, and the entry points that Python calls.
#include <stdarg.h>

#include <exception>
#include <map>
#include <string>

#include "localneuron/calls.h"

using torch::Tensor;

namespace {
constexpr size_t TCM_BYTES = 16 * 1024, STREAM_BYTES = 4 * 1024, TCM_ALIGNMENT = 16;
constexpr int POISON = 0x42;

struct Failure {
    std::string text;
};

struct Operator {
    std::string library, name, kernel;
    localneuron::Callable shape;
};

struct State {
    std::vector<Operator> operators;
    std::map<std::string, localneuron::Callable> kernels;
    bool has_data = false, has_named_output = false;
    uint32_t core = 0, cores = 1;
    Tensor output;
    alignas(64) char tcm[TCM_BYTES];
    std::map<size_t, size_t> taken;  // The offset and size of each block of TCM.
    size_t most_printed = 0;
    std::string printed, warnings, answer;
};

// Other files register their functions while the library loads, in any order.
State& state() {
    static State instance;
    return instance;
}

std::string formatted(const char* format, va_list arguments) {
    char* text = nullptr;
    std::string result = vasprintf(&text, format, arguments) < 0 ? "" : text;
    free(text);
    return result;
}

void warn(const std::string& text) {
    if (state().warnings.find(text) == std::string::npos) state().warnings += text + "\n";
}

bool is_float(torch::Dtype type) { return type >= torch::kHalf; }

template <typename Visitor>
auto visit(torch::Dtype type, Visitor visitor) {
    switch (type) {
        case torch::kByte: return visitor(uint8_t());
        case torch::kChar: return visitor(int8_t());
        case torch::kShort: return visitor(int16_t());
        case torch::kInt: return visitor(int32_t());
        case torch::kLong: return visitor(int64_t());
        case torch::kHalf: return visitor(torch::Half());
        case torch::kBFloat16: return visitor(torch::BFloat16());
        default: return visitor(float());
    }
}

template <typename Body>
const char* guarded(Body body) {
    try {
        body();
        return nullptr;
    } catch (const Failure& failure) {
        state().answer = failure.text;
    } catch (const std::exception& error) {
        state().answer = std::string("it threw ") + error.what();
    } catch (...) {
        state().answer = "it threw an exception";
    }
    return state().answer.c_str();
}
}  // namespace

namespace localneuron {
void fail(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    Failure failure{formatted(format, arguments)};
    va_end(arguments);
    throw failure;
}

uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float from_bfloat16(uint16_t bits) {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
}

uint16_t to_half(float value) {
    uint16_t sign = signbit(value) ? 0x8000 : 0;
    float size = fabsf(value);
    if (!(size < 65520)) return sign | (isnan(value) ? 0x7E00 : 0x7C00);
    int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
    // The leading bit, and any carry from rounding, add to the exponent's field.
    return sign | (((exponent + 14) << 10) + int(nearbyintf(ldexpf(size, 10 - exponent))));
}

float from_half(uint16_t bits) {
    int field = bits >> 10 & 31, fraction = bits & 1023;
    float size = field == 31 ? (fraction ? NAN : INFINITY)
                             : ldexpf(fraction + (field ? 1024 : 0), (field ? field : 1) - 25);
    return bits & 0x8000 ? -size : size;
}

Hold::Hold(const Tensor& tensor, Tensor::Use use) : tensor_(tensor), use_(use) {
    auto& storage = tensor.storage();
    const int* uses = storage.uses;
    bool is_stream = use >= Tensor::READ_STREAM;
    bool clashes = uses[Tensor::WRITE_STREAM] || (is_stream && uses[Tensor::WRITE]) ||
                   (use == Tensor::WRITE && uses[Tensor::READ_STREAM]) ||
                   (use == Tensor::WRITE_STREAM && (uses[Tensor::READ] || uses[Tensor::READ_STREAM]));
    const char* text = "potentially incoherent access: a stream accessor shares a tensor with an accessor that writes";
    if (clashes && storage.policy == torch::CoherencyEnforcer::COHERENT) fail("%s", text);
    if (clashes && storage.policy == torch::CoherencyEnforcer::INCOHERENT_VERBOSE) warn(text);
    if (state().cores > 1) warn("in multicore mode only TCM accessors give right results");
    storage.uses[use]++;
    if (is_stream) cache_ = torch::neuron::tcm_malloc(STREAM_BYTES);
}

Hold::Hold(const Hold& other) : tensor_(other.tensor_), use_(other.use_) {
    if (is_open()) tensor_.storage().uses[use_]++;
}

void Hold::close() {
    if (is_open()) tensor_.storage().uses[use_]--;
    torch::neuron::tcm_free(cache_);
    tensor_ = Tensor(), cache_ = nullptr;
}

void check_transfer(const Tensor& tensor, const void* tcm, size_t offset, size_t count) {
    size_t size = tensor.numel(), start = uintptr_t(tcm) - uintptr_t(state().tcm);
    if (offset > size || count > size - offset)
        fail("a TCM accessor copies %zu elements from position %zu of a tensor of %zu", count, offset, size);
    if (!tcm && count) fail("a TCM accessor got a null buffer: tcm_malloc had no room");
    if (start >= TCM_BYTES) return warn("a TCM accessor copies a buffer that is not from tcm_malloc");
    auto block = state().taken.upper_bound(start);
    if (block == state().taken.begin() || (--block, start + count * tensor.element_size() > block->first + block->second))
        fail("a TCM accessor copies %zu elements, which overrun the buffer from tcm_malloc", count);
}

Tensor& map(Tensor& result, const Function& function, Operand x, Operand y, Operand z) {
    const Operand* operands[] = {&x, &y, &z};
    const Tensor& first = x.tensor.defined() ? x.tensor : y.tensor;
    torch::Dtype type = first.dtype();
    for (const Operand* each : operands) {
        if (each->tensor.defined() && each->tensor.sizes() != first.sizes())
            fail("the shapes of a function's operands differ, and it does not broadcast");
        if (each->tensor.defined() && each->tensor.dtype() > type) type = each->tensor.dtype();
        bool makes_float = !each->tensor.defined() && each->number.isFloatingPoint() && function.kind != Kind::BITS;
        if ((makes_float || function.kind == Kind::REAL) && !is_float(type)) type = torch::kFloat;
    }
    if (function.kind == Kind::BITS && is_float(type)) fail("a bitwise function needs tensors of an integral type");
    if (!result.defined()) result = Tensor(first.sizes(), type);
    if (result.numel() != first.numel()) fail("the result of an _out function has the wrong size");
    for (int64_t i = 0; state().has_data && i < first.numel(); i++) {
        auto at = [i](const Operand& operand) { return operand.tensor.defined() ? operand.tensor.get(i) : operand.number; };
        if (is_float(type)) result.set(i, function.real(at(x).toDouble(), at(y).toDouble(), at(z).toDouble()));
        else result.set(i, function.whole(at(x).toLong(), at(y).toLong(), at(z).toLong()));
    }
    return result;
}

Tensor Parameter<Tensor>::of(const Value& value) {
    return Tensor(torch::IntArrayRef(value.sizes, size_t(value.rank)), torch::Dtype(value.type), value.bytes);
}

bool add_kernel(const char* name, Callable kernel) { return state().kernels.emplace(name, kernel).second; }

Library& Library::add(const char* name, Callable shape, const char* kernel) {
    state().operators.push_back({name_, name, kernel, shape});
    return *this;
}
}  // namespace localneuron

namespace torch {
using localneuron::fail;

size_t elementSize(Dtype type) {
    return visit(type, [](auto element) { return sizeof element; });
}

Tensor::Tensor(const IntArrayRef& sizes, Dtype type, void* bytes) {
    IntArrayRef strides = sizes;
    int64_t count = 1;
    for (size_t dimension = sizes.size(); dimension--;) {
        strides[dimension] = count;
        if (sizes[dimension] < 0 || __builtin_mul_overflow(count, sizes[dimension], &count))
            fail("a tensor cannot have a dimension of size %lld", (long long)sizes[dimension]);
    }
    bool is_owned = !bytes && state().has_data;
    if (is_owned && !(bytes = calloc(count + 1, elementSize(type)))) fail("there is no memory for a tensor");
    if (is_owned) memset(bytes, POISON, count * elementSize(type));
    storage_ = new Storage{sizes, strides, type, count, (char*)bytes, is_owned, CoherencyEnforcer::COHERENT, 1, {}};
}

Tensor::Tensor(const Tensor& other) : storage_(other.storage_) {
    if (storage_) storage_->references++;
}

Tensor& Tensor::operator=(const Tensor& other) {
    Tensor old(other);
    std::swap(storage_, old.storage_);
    return *this;
}

Tensor::~Tensor() {
    if (!storage_ || --storage_->references) return;
    if (storage_->is_owned) free(storage_->bytes);
    delete storage_;
}

Tensor::Storage& Tensor::storage() const {
    if (!storage_) fail("a tensor is undefined");
    return *storage_;
}

size_t Tensor::wrapped(int64_t dimension) const {
    if (dimension < -dim() || dimension >= dim()) fail("Dimension out of range: %lld", (long long)dimension);
    return dimension < 0 ? dimension + dim() : dimension;
}

char* Tensor::elements(size_t itemsize, bool are_floats) const {
    if (!state().has_data) fail("a shape function cannot access the data of a tensor");
    if (itemsize != element_size() || are_floats != is_float(dtype()))
        fail("an accessor's element type is not that of its tensor");
    return storage().bytes;
}

Scalar Tensor::get(int64_t position) const {
    return visit(dtype(), [&](auto element) { return Scalar(((decltype(element)*)storage_->bytes)[position]); });
}

void Tensor::set(int64_t position, const Scalar& value) const {
    visit(dtype(), [&](auto element) { ((decltype(element)*)storage_->bytes)[position] = value.to<decltype(element)>(); });
}

Tensor& Tensor::fill_(const Scalar& value) const {
    if (state().has_data && numel()) set(0, value);
    for (size_t done = element_size(); state().has_data && done < nbytes(); done *= 2)
        memcpy(storage_->bytes + done, storage_->bytes, std::min(done, nbytes() - done));
    return const_cast<Tensor&>(*this);
}

Tensor eye(int64_t n, int64_t m, TensorOptions options) {
    Tensor result = zeros({n, m}, options);
    for (int64_t i = 0; state().has_data && i < n && i < m; i++) result.set(i * m + i, 1);
    return result;
}

void* neuron::tcm_malloc(size_t nbytes) {
    size_t start = 0;
    for (auto [offset, size] : state().taken) {
        if (offset - start >= nbytes && offset > start) break;
        start = (offset + size + TCM_ALIGNMENT - 1) / TCM_ALIGNMENT * TCM_ALIGNMENT;
    }
    if (!nbytes || nbytes > TCM_BYTES - start) return nullptr;
    state().taken[start] = nbytes;
    return state().tcm + start;
}

void neuron::tcm_free(void* pointer) {
    if (pointer && !state().taken.erase(uintptr_t(pointer) - uintptr_t(state().tcm)))
        warn("tcm_free got a pointer that is not from tcm_malloc");
}
}  // namespace torch

uint32_t get_cpu_id() { return state().core; }
uint32_t get_cpu_count() { return state().cores; }

Tensor get_dst_tensor() {
    state().has_named_output = true;
    return state().output;
}

#define EXPORT extern "C" __attribute__((visibility("default")))

// The linker sends the library's calls of printf here. A full queue drops its oldest bytes.
extern "C" int __wrap_printf(const char* format, ...) {
    State& now = state();
    va_list arguments;
    va_start(arguments, format);
    std::string text = formatted(format, arguments);
    va_end(arguments);
    if (!now.has_data) fputs(text.c_str(), stdout);
    else if (now.core == 0) now.printed += text;
    if (now.printed.size() > 2 * now.most_printed) now.printed.erase(0, now.printed.size() - now.most_printed);
    return int(text.size());
}

// A line for each operator: its library, name, kernel, and the signatures of its two functions.
EXPORT const char* localneuron_operators() {
    State& now = state();
    now.answer.clear();
    for (const Operator& each : now.operators) {
        auto kernel = now.kernels.find(each.kernel);
        now.answer += each.library + "\t" + each.name + "\t" + each.kernel + "\t" + each.shape.signature + "\t" +
                      (kernel == now.kernels.end() ? "?" : kernel->second.signature) + "\n";
    }
    return now.answer.c_str();
}

// This and the next give null, or the text of an error.
EXPORT const char* localneuron_shape(int64_t number, const localneuron::Value* values, localneuron::Value* result) {
    state().has_data = false;
    return guarded([&] {
        const localneuron::Callable& shape = state().operators[number].shape;
        Tensor output = shape.call(shape.function, values);
        result->type = int64_t(output.dtype()), result->rank = output.dim();
        for (int64_t i = 0; i < output.dim() && i < 8; i++) result->sizes[i] = output.size(i);
    });
}

EXPORT const char* localneuron_run(int64_t number, const localneuron::Value* values, const localneuron::Value* result,
                                   int64_t cores, int64_t most_printed) {
    State& now = state();
    now.has_data = true, now.cores = cores, now.most_printed = most_printed;
    now.printed.clear(), now.warnings.clear();
    return guarded([&] {
        const localneuron::Callable& kernel = now.kernels.at(now.operators[number].kernel);
        now.output = localneuron::Parameter<Tensor>::of(*result);
        for (now.core = 0; now.core < now.cores; now.core++) {
            now.taken.clear(), now.has_named_output = false;
            Tensor returned = kernel.call(kernel.function, values);
            if (now.has_named_output) continue;
            if (cores > 1) warn("in multicore mode the result must be written to get_dst_tensor()");
            if (returned.numel() != now.output.numel() || returned.dtype() != now.output.dtype())
                localneuron::fail("its result has another size or type than its shape function gave");
            memmove(result->bytes, returned.storage().bytes, returned.nbytes());
        }
    });
}

EXPORT const char* localneuron_printed() { return state().printed.c_str(); }
EXPORT const char* localneuron_warnings() { return state().warnings.c_str(); }
