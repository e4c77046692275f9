"""JAX and TensorFlow."""

from localneuron.tools.compatibility.behaviours import DEPARTURE, INFERRED, MANUAL

NOT_BUILT = [
    ("TensorFlow 1, with `tensorflow.neuron.saved_model`", "`NotImplementedError`."),
    ("TensorFlow Serving", "It is not shipped, and cannot run a saved model, which calls back into Python."),
    ("A SavedModel that the real SDK compiled", "TensorFlow's error for the unknown operator `NeuronOp`."),
    ("Tracing a TensorFlow model that holds a lookup table", "`NotImplementedError`."),
    ("A JAX job of several processes", "JAX's `RuntimeError`, when the platform starts."),
    (
        "JAX's matrix factorisations, such as an orthogonal initialiser's QR; `approx_max_k`",
        "`NotImplementedError`.",
    ),
]

BEHAVIOURS = {
    "JAX": [
        ("JAX's default devices are the visible NeuronCores, except on Inf1.", MANUAL),
        ("In a process that has imported `torch_xla` or `torch_neuronx`, JAX stays on the CPU.", DEPARTURE),
        (
            "`cond`, dynamic loops, host callbacks, DLPack, complex numbers, integer dots, variadic "
            "reductions, `reduce_precision`, and FP8 types but `e4m3` and `e5m2` are refused.",
            MANUAL,
        ),
        ("`argmax`, `argmin`, a sort by one key, and `jax.checkpoint` compile.", INFERRED),
        ('A read that is out of range fails the execution, even under `mode="fill"`.', MANUAL),
        (
            "A write that is out of range is dropped: on one core with a warning, on several without.",
            DEPARTURE,
        ),
        ("Threefry, `randint` and sparse arrays give the CPU's values, with a warning.", DEPARTURE),
        ("Any set of cores can form a mesh, connected or not.", DEPARTURE),
        ("An array takes device memory from the first time that a graph reads or writes it.", DEPARTURE),
        ("A snapshot of a function on several cores holds the first core's tensors.", DEPARTURE),
    ],
    "TensorFlow": [
        ("`trace` leaves on the CPU what cannot be compiled, and `on_neuron_ratio` tells the rest.", MANUAL),
        ("A warning names each node that is left on the CPU, and why.", DEPARTURE),
        ("Loops, branches, random numbers, strings and data-dependent shapes stay on the CPU.", INFERRED),
        (
            "For Inf1, operators outside the manual's two lists stay on the CPU unless they are chosen.",
            INFERRED,
        ),
        ("A subgraph with no matmul or convolution stays on the CPU, if another has one.", INFERRED),
        ("`on_neuron_ratio` and `analyze_model` count neither constants nor known shapes.", INFERRED),
        (
            "A model is loaded at its first call, on up to four cores, or on those of `auto_multicore`.",
            MANUAL,
        ),
        ("Without `--extract-weights`, a model's weights must take less than 2 GiB.", MANUAL),
        (
            "A saved model holds its NEFFs as variables, and its `NeuronOp`s as `EagerPyFunc` nodes.",
            DEPARTURE,
        ),
        ("`tf.keras` is Keras 2, as in TensorFlow 2.10, unless `TF_USE_LEGACY_KERAS=0`.", INFERRED),
        ("`tf_neuron_check_model.py` reads TensorFlow 2's SavedModels too.", DEPARTURE),
    ],
}

NO_EFFECT = [
    ("`precision` and `algorithm` of JAX's dots", "The compiler's flags alone choose the precision."),
    ("`jax_compilation_cache_dir`", "NEFFs are kept in Neuron's own cache."),
    ("`--xla_dump_hlo_pass_re` in `XLA_FLAGS`", "Each graph is dumped once, before it is compiled."),
]
