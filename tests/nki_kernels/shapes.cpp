#include <torch/torch.h>

#include "torchneuron/register.h"

torch::Tensor alike(torch::Tensor x) { return torch::zeros(x.sizes(), x.options()); }
torch::Tensor like_second(torch::Tensor, torch::Tensor x) { return alike(x); }
torch::Tensor like_first(torch::Tensor x, torch::Scalar, double, int64_t) { return alike(x); }
torch::Tensor flat(torch::Tensor x, int64_t) { return torch::zeros({x.numel()}, torch::kFloat); }

NEURON_LIBRARY(tested, m) {
    m.def("relu", &alike, "rectify");
    m.def("relu_backward", &like_second, "rectify_slope");
    m.def("formula", &like_first, "formula");
    m.def("bits", &alike, "bits");
    m.def("misbehave", &flat, "misbehave");
}
