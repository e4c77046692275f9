"""Elementary functions on tensors long enough for the host's widest vectors, which have code of their own."""

import pytest
import torch

import torch_neuronx
from support import EXACT

ARCTANGENTS = "acos asin atan"
OTHERS = "asinh atanh cos cosh erf erfc exp expm1 log log1p rsqrt sigmoid sin sinh sqrt tan tanh"


@pytest.mark.parametrize("names", [ARCTANGENTS, OTHERS], ids=["arctangents", "others"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_function_matches_eager(names, dtype):
    def functions(x):
        return {name: getattr(torch, name)(x) for name in names.split()}

    x = torch.linspace(0.05, 0.95, 1003).to(dtype)
    torch.testing.assert_close(torch_neuronx.trace(functions, x, compiler_args=EXACT)(x), functions(x))
