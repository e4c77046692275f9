"""The variables of NKI kernels and custom operators."""

from localneuron.settings.declare import Setting, boolean, free_text, whole

_LARGEST_QUEUE = 2**17


def _queue_bytes(text: str) -> int:
    size = whole(text)
    if size > _LARGEST_QUEUE or size & (size - 1):
        raise ValueError(f"it is not 0 or a power of two up to {_LARGEST_QUEUE}")
    return size


NKI_FP32 = Setting(
    "LOCALNEURON_NKI_FP32",
    boolean,
    "0 or 1",
    True,
    "With 0, `nki.simulate_kernel` rounds on-chip tiles of narrow floats as the chip does. Unset, it keeps "
    "them in fp32, as the SDK's simulator does.",
)
GPSIMD_STDOUT_BYTES = Setting(
    "NEURON_RT_GPSIMD_STDOUT_QUEUE_SIZE_BYTES",
    _queue_bytes,
    f"0, or a power of two up to {_LARGEST_QUEUE}",
    0,
    "How much of a custom operator's `printf` output is kept and logged, at the level INFO. Unset, none.",
)
CXX = free_text(
    "CXX", "a command", "The C++ compiler for custom operators. Unset, `c++`, `g++` or `clang++`."
)
