// The kernels of test_custom_operators.py.
#include <cassert>
#include <cstdio>

#include <torch/torch.h>

torch::Tensor rectify(const torch::Tensor& x) {
    torch::Tensor out = torch::empty(x.sizes(), torch::kFloat);
    auto from = x.accessor<float, 2>();
    auto to = out.accessor<float, 2>();
    for (int64_t row = 0; row < x.size(0); row++)
        for (int64_t column = 0; column < x.size(1); column++) to[row][column] = fmaxf(from[row][column], 0);
    return out;
}

torch::Tensor rectify_slope(const torch::Tensor& slope, const torch::Tensor& x) {
    assert(slope.sizes() == x.sizes());
    torch::Tensor out = torch::empty(x.sizes(), torch::kFloat);
    auto slopes = slope.read_stream_accessor<float>(), values = x.read_stream_accessor<float>();
    auto to = out.write_stream_accessor<float>();
    for (int64_t i = 0; i < x.numel(); i++) to.write(slopes.read() * (values.read() > 0));
    return out;
}

torch::Tensor formula(torch::Tensor x, torch::Scalar power, double scale, int64_t limit) {
    torch::Tensor size = torch::abs(x), out = torch::full(x.sizes(), 1, x.scalar_type());
    torch::add_out(out, out, torch::pow(size, power), scale);
    return torch::clamp(out, 0, limit);
}

torch::Tensor bits(const torch::Tensor& x) { return torch::bitwise_or(1, torch::bitwise_not(x)); }

torch::Tensor misbehave(const torch::Tensor& x, int64_t how) {
    size_t count = x.numel();
    torch::Tensor out = torch::zeros({count}, torch::kFloat);
    if (how == 0) out.accessor<float, 1>()[count] = 1;
    if (how == 1) x.accessor<int32_t, 2>();
    if (how == 2) return torch::eye(1, 1, torch::kFloat);
    if (how == 4) out.set_accessor_coherence_policy(torch::CoherencyEnforcer::Policy::INCOHERENT_VERBOSE);
    if (how == 3 || how == 4) {
        auto reader = out.read_stream_accessor<float>();
        auto writer = out.write_stream_accessor<float>();
    }
    if (how == 5) {
        auto reader = x.read_stream_accessor<float>();
        void* most = torch::neuron::tcm_malloc(12 * 1024);
        printf("dropped, since the queue is short\n");
        std::printf("%d then %d\n", most != nullptr, torch::neuron::tcm_malloc(1) != nullptr);
    }
    return out;
}
