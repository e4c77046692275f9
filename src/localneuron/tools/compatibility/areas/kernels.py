"""NKI kernels and custom C++ operators."""

from localneuron.tools.compatibility.behaviours import DEPARTURE, INFERRED, MANUAL

NOT_BUILT = [
    (
        "The newer top-level `nki` language; `neuronxcc.nki`'s `nccl`, `compiler.backends` and "
        "private modules, but for `attention_isa_kernel`; its `docs`, but for LayerNorm; `FrameworkKernel`",
        "The import fails.",
    ),
    ("Kernels and custom operators that the real SDK built", "`NotImplementedError`."),
    (
        "A mask that is no rectangle, on a matmul, a transpose, a scan, a gather or a search; a tile "
        "as the subscript of a block dimension on chip",
        "`NotImplementedError`.",
    ),
    (
        "A saved model with a custom operator, on a machine that has not loaded its library",
        "`NotImplementedError`, which asks for `custom_op.load_library`.",
    ),
]

BEHAVIOURS = {
    "Kernels and custom operators": [
        ("A kernel's documented errors are `SyntaxError`s, with the device's text.", MANUAL),
        ("Block dimensions before `par_dim` are accepted without a warning.", DEPARTURE),
        ("A one-element tile among slices drops its dimension, as an integer does.", INFERRED),
        ("NumPy's elementwise functions and reductions on a tile are those of `nki.language`.", INFERRED),
        (
            "Every trip of a kernel's loop is traced, so its index works wherever a Python integer does.",
            DEPARTURE,
        ),
        (
            "`nki.simulate_kernel` rounds narrow floats as the chip does, and not as the SDK's simulator.",
            DEPARTURE,
        ),
        ("An activation that is out of range gives the exact value, with a warning.", DEPARTURE),
        ("Directly allocated tiles that overlap keep their own values, with a warning.", DEPARTURE),
        ("A kernel's casts to integers round to nearest even, and saturate.", INFERRED),
        ("A slice that runs past a kernel's tensor is an error, unless a mask stops it.", INFERRED),
        ("A kernel converts 64-bit arguments to 32 bits, with a warning.", INFERRED),
        ("`nki.benchmark` gives one predicted latency for every percentile.", DEPARTURE),
        (
            "The built-in kernels take the SDK's arguments, and have instructions and times of their own.",
            INFERRED,
        ),
        ("What is undefined behaviour in a custom operator's accessors is an error or a warning.", DEPARTURE),
    ]
}

NO_EFFECT = [
    (
        "`warmup`, `iters` of `nki.benchmark`; `overwrite` of `nki.profile`",
        "Nothing is measured, and files are always replaced.",
    ),
    (
        "`additional_compile_opt`, but for `--target`; `debug_kernel`, "
        "`show_compiler_tb`, `enable_out_of_bound_check`",
        "A kernel has no compiler passes, and its bounds are always checked.",
    ),
    (
        "`skip_middle_end_transformations`, `enable_stack_allocator`; a loop's "
        "`directives` and `precise_schedule`",
        "The predicted schedule is the same.",
    ),
    (
        "`name` of a tensor or an instruction; `dge_mode`; `parallel_reduce`, "
        "`asynchronous` of `nl.all_reduce`",
        "They change neither values nor predicted times.",
    ),
    (
        "Any other keyword that a function of `nki.language` or `nki.isa` does not know",
        "They all take `**kwargs`, as the SDK's do.",
    ),
    (
        "`attn_core_tile_size` of `FlashConfig`; `mixed_precision` of `flash_attn_bwd`",
        "The built-in kernels choose their own tiles, and the gradient always accumulates in fp32.",
    ),
]
