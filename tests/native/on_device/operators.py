"""PyTorch's OpInfo samples and the fuzzer's random programs, against eager PyTorch.

`NATIVE_TESTS_STRIDE` is how many entries there are to each that runs.
"""

import contextlib
import os
import warnings
import zlib

import pytest
import torch

from fuzzing import programs
from operators import opinfo

STRIDE = int(os.environ.get("NATIVE_TESTS_STRIDE", 24))
EXPECTED = {
    **dict.fromkeys("sparse.mm.reduce sparse.sampled_addmm to_sparse".split(), "the device is dense"),
    "as_strided.partial_views": "it reads storage that a device copy does not have",
    "hash_tensor": "it is not built",
    "chalf": "the graph has no complex32",
    "_native_batch_norm_legit float32 out": "it is not built",
    "masked.logsumexp int64 functional": "it fills with the least int64, of which the low 32 bits are kept",
}


def case(name, dtype, form):
    reason = EXPECTED.get(name) or EXPECTED.get(f"{name} {dtype} {form}", "")
    return pytest.param(name, dtype, form, marks=pytest.mark.xfail(bool(reason), reason=reason))


# Each with how many times rarer its entries are.
SWEEPS = {
    ("float32", "functional"): 1,
    ("float32", "out"): 4,
    ("bfloat16", "in-place"): 4,
    ("int64", "functional"): 4,
}
CASES = [
    case(name, dtype, form)
    for (dtype, form), rarity in SWEEPS.items()
    for name in opinfo.entries_for(opinfo.DTYPES[dtype], form)
    if zlib.crc32(f"{name}{dtype}{form}".encode()) % (STRIDE * rarity) == 0 and "empty" not in name
]


@pytest.mark.parametrize(("name", "dtype", "form"), CASES)
def test_an_operator_gives_what_eager_does(name, dtype, form):
    calls = opinfo.calls_of(name, opinfo.DTYPES[dtype], 3, form)
    function = opinfo._function(opinfo.ENTRIES[name], form)
    run, inputs = opinfo.as_one_function(function, calls, opinfo.stays_on_cpu(name))
    for _ in range(2):  # The first call of a signature takes another way.
        with warnings.catch_warnings(action="ignore"):
            actual = run(*(x.to("neuron") for x in inputs))
            actual = opinfo.map_leaves(lambda x: x.cpu() if torch.is_tensor(x) else x, actual)
            with contextlib.suppress(opinfo.OtherRandomNumbersError):  # The device has its own generator.
                opinfo.check(function, calls, actual, 0.0)


@pytest.mark.parametrize("seed", range(240 // STRIDE))
def test_a_random_program_gives_what_eager_does(seed):
    programs.check(seed, "neuron")
