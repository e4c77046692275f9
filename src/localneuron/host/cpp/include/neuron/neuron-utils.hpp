#pragma once
#include "localneuron/tensor.h"

uint32_t get_cpu_id();
uint32_t get_cpu_count();
// The operator's output. Once this has been called, what the operator returns is ignored.
torch::Tensor get_dst_tensor();
