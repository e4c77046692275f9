"""PyTorch's own operator samples, against eager. Each exception must fail in the way that its table says.

CI runs one entry in twenty-four; `--exhaustive` runs them all.
"""

import zlib

import pytest
import torch

from localneuron.errors import DeviceError, NotBuiltError
from localneuron.frontends.torch.lazy import live
from operators import opinfo
from operators.opinfo import FrozenValueError, OtherRandomNumbersError, RefusedError, WrongValuesError
from operators.opinfo_gradients import compare_gradients, differentiable


def each(names, error, reason):
    return dict.fromkeys(names.split(), (error, reason))


_COMPLEX = "cdouble cfloat complex linalg.eig linalg.eigvals polar stft view_as_complex"
_FFT = " ".join(name for name in opinfo.ENTRIES if name.startswith("fft.") and "shift" not in name)
_DROPPING = """
nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
nn.functional.feature_alpha_dropout.with_train nn.functional.fractional_max_pool2d
nn.functional.fractional_max_pool3d nn.functional.multi_head_attention_forward nn.functional.rrelu
nn.functional.scaled_dot_product_attention svd_lowrank
"""
_SAMPLERS = """
bernoulli cauchy exponential geometric log_normal multinomial normal normal.in_place normal.number_mean
pca_lowrank rand_like randint randint_like randn randn_like uniform
"""
_SIZED_BY_DATA = """
__getitem__ argwhere linalg.lstsq linalg.lstsq.grad_oriented masked_select nonzero repeat_interleave unique
unique_consecutive
"""
_RANDOM = OtherRandomNumbersError, "the device has a generator of its own; see test_random.py"

EVERYWHERE = {
    **each(f"{_COMPLEX} {_FFT}", RefusedError, "the device has no complex numbers"),
    **each("argsort msort nanquantile quantile sort", RefusedError, "the device has no sorting"),
    **each(_DROPPING, *_RANDOM),
    **each("sparse.mm.reduce sparse.sampled_addmm to_sparse", NotImplementedError, "the device is dense"),
    **each("chalf", DeviceError, "torch-xla has no complex32"),
    **each("as_strided.partial_views", RuntimeError, "it reads storage that a device copy does not have"),
}
TRACED = EVERYWHERE | {
    **each(_SIZED_BY_DATA, RefusedError, "the device has no shapes that depend on data"),
    **each(_SAMPLERS, *_RANDOM),
    **each("allclose equal item", DeviceError, "a trace cannot return a Python number"),
    **each(
        "cov narrow nn.functional.gaussian_nll_loss",
        FrozenValueError,
        "it reads a value on the host, which a trace freezes",
    ),
    **each(
        "empty empty_like empty_permuted empty_strided new_empty new_empty_strided",
        WrongValuesError,
        "fresh memory is undefined in eager, and zero here",
    ),
    **each(
        "linalg.eigh linalg.svd svd", WrongValuesError, "vectors differ in sign; see test_linear_algebra.py"
    ),
    **each(
        "hash_tensor linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve",
        NotBuiltError,
        "it has no lowering",
    ),
}
IN_BF16 = TRACED | {
    **each("mode topk", WrongValuesError, "bf16 makes ties, and the index of a tie is unspecified"),
    **each("native_layer_norm", AssertionError, "the statistics are fp32, as on other accelerators"),
    **each("nn.functional.multi_head_attention_forward", WrongValuesError, "softmax magnifies a rounding"),
}
# In training, rrelu runs on the CPU, with eager's generator.
GRADIENTS = {name: why for name, why in EVERYWHERE.items() if name != "nn.functional.rrelu"}
KINDS = {
    "fp32": (opinfo.entries_for(torch.float32), TRACED),
    "bf16": (opinfo.entries_for(torch.bfloat16), IN_BF16),
    "gradients": (differentiable(), GRADIENTS),
}


def cases(kind):
    names, exceptions = KINDS[kind]
    for name in names:
        is_sampled = zlib.crc32(f"{kind} {name}".encode()) % 24 == 0
        marks = [] if is_sampled and name not in opinfo.SLOW else [pytest.mark.exhaustive]
        if name in exceptions:
            marks.append(pytest.mark.xfail(raises=exceptions[name][0], reason=exceptions[name][1]))
        yield pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", list(cases("fp32")))
def test_fp32(name):
    opinfo.compare(name, opinfo.calls_of(name, torch.float32), tolerance=opinfo.TOLERANCES[torch.float32])


@pytest.mark.parametrize("name", list(cases("bf16")))
def test_bf16(name):
    opinfo.compare(name, opinfo.calls_of(name, torch.bfloat16), tolerance=opinfo.TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("name", list(cases("gradients")))
def test_gradients(name):
    try:
        compare_gradients(name)
    finally:
        live.take()  # A refused sample's tensors live on in its error, and a later step would compile them.


@pytest.mark.parametrize("kind", KINDS)
def test_nine_in_ten_of_what_the_device_runs_have_no_exception(kind):
    names, exceptions = KINDS[kind]
    errors = [exceptions.get(name, [None])[0] for name in names]
    on_device = [error for error in errors if error is not RefusedError]
    assert on_device.count(None) >= 0.9 * len(on_device)
