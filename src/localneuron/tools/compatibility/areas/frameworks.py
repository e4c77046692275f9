"""JAX and TensorFlow."""

from localneuron.tools.compatibility.behaviours import DEPARTURE, INFERRED, MANUAL

NOT_BUILT = [
    ("A JAX job of several processes", "JAX's `RuntimeError`, when the platform starts."),
    ("JAX's matrix factorisations, such as the QR of an orthogonal initialiser", "`NotImplementedError`."),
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
        ("An index that is out of range fails the execution, whatever the `mode` of the indexing.", MANUAL),
        ("Threefry, `randint` and sparse arrays give the CPU's values, with a warning.", DEPARTURE),
        ("Any set of cores can form a mesh, connected or not.", DEPARTURE),
        ("An array takes device memory from the first time that a graph reads or writes it.", DEPARTURE),
        ("A snapshot of a function on several cores holds the first core's tensors.", DEPARTURE),
    ],
}

NO_EFFECT = [
    ("`precision` and `algorithm` of JAX's dots", "The compiler's flags alone choose the precision."),
    ("`jax_compilation_cache_dir`", "NEFFs are kept in Neuron's own cache."),
    ("`--xla_dump_hlo_pass_re` in `XLA_FLAGS`", "Each graph is dumped once, before it is compiled."),
]
