// Usage: libtorch MODEL. Threads run copies of a saved model on multiples of one input, and print the results.
// It calls nothing of libnrt, so only LibTorch's own symbols can keep libtorchneuron linked.
#include <torch/csrc/jit/serialization/import.h>
#include <ATen/ops/arange.h>

#include <cstdio>
#include <thread>

int main(int argc, char **argv) {
    setenv("NEURON_RT_VISIBLE_CORES", argc > 2 ? argv[2] : "0-1", 1);
    const at::Tensor input = at::arange(16, at::kFloat).reshape({2, 8});
    torch::jit::Module shared = torch::jit::load(argv[1]);
    std::vector<at::Tensor> results(4);
    std::vector<std::thread> threads;
    for (int i = 0; i < 4; i++) {
        threads.emplace_back([&, i] {
            torch::jit::Module model = i % 2 ? torch::jit::load(argv[1]) : shared;
            for (int run = 0; run < 20; run++) results[i] = model.forward({input.mul(i + 1)}).toTensor();
        });
    }
    for (auto &thread : threads) thread.join();
    for (const auto &result : results)
        for (int64_t i = 0; i < result.numel(); i++) std::printf("%.9g ", result.data_ptr<float>()[i]);
    try {
        shared.forward({input.reshape({4, 4})});
    } catch (const std::exception &error) {
        std::fprintf(stderr, "caught: %s\n", error.what());
    }
    shared.forward({input});
}
