"""The variables of NKI kernels and custom operators."""

from localneuron.settings.declare import Setting, boolean, free_text, one_of, whole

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
NKI_STRICT = Setting(
    "LOCALNEURON_NKI_STRICT",
    boolean,
    "0 or 1",
    True,
    "With 0, a kernel of `nki` whose results are undefined, or whose live tiles do not fit, only warns.",
)
NKI_SIMULATOR = Setting(
    "NKI_SIMULATOR",
    boolean,
    "0 or 1",
    False,
    "With 1, every call of an `nki.jit` kernel is `nki.simulate`'s.",
)
NKI_PRECISE_FP = Setting(
    "NKI_PRECISE_FP",
    boolean,
    "0 or 1",
    True,
    "With 0, `nki.simulate` keeps automatically allocated tiles of narrow floats in fp32.",
)
NKI_FRONTEND = free_text(
    "NKI_COMPILER_FRONTEND", "a name", "With `custom`, `nl.dynamic_range` and `while register:` are accepted."
)
NKI_TARGETS = {"gen2": "trn1", "gen3": "trn2", "gen4": "trn3"}
NKI_TARGET = Setting[str | None](
    "NEURON_PLATFORM_TARGET_OVERRIDE",
    one_of("inf2", "trn1n", *NKI_TARGETS.values(), *NKI_TARGETS),
    "inf2, trn1, trn1n, trn2, trn3, gen2, gen3 or gen4",
    None,
    "The chip that kernels of `nki` are traced for. Unset, the named instance's, or else Trn2.",
)
NKI_LNC_CONSISTENCY = Setting(
    "NEURON_ENFORCE_NKI_LNC_CONSISTENCY",
    boolean,
    "0 or 1",
    True,
    "With 0, a kernel of `nki` may use fewer physical cores than its graph.",
)
NKI_PE_TRANSPOSE = Setting(
    "NKI_DMA_TRANSPOSE_AS_PE_TRANSPOSE",
    boolean,
    "true or false",
    False,
    "With true, a kernel of `nki` has seven banks of PSUM.",
)
GPSIMD_STDOUT_BYTES = Setting(
    "NEURON_RT_GPSIMD_STDOUT_QUEUE_SIZE_BYTES",
    _queue_bytes,
    f"0, or a power of two up to {_LARGEST_QUEUE}",
    0,
    "How much of a custom operator's `printf` output is kept and logged, at the level INFO. Unset, none.",
)
CC = free_text("CC", "a command", "The C compiler for `localneuron libnrt`. Unset, `cc`, `gcc` or `clang`.")
CXX = free_text(
    "CXX", "a command", "The C++ compiler for custom operators. Unset, `c++`, `g++` or `clang++`."
)
