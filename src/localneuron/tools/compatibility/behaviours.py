"""The rows of the compatibility page that no other table of the code holds."""

MANUAL, LOG, INFERRED = "manual", "public log", "inferred"
DEPARTURE = "departs from the device"
BYTEPS, NOT_AS_BYTEPS = "BytePS 0.2.5", "departs from BytePS"

NOT_BUILT = [
    (
        "SPMD and `torch.compile`, which Neuron 2.24 does not support; FSDP's MiCS",
        "`NotImplementedError` on use.",
    ),
    (
        "Collectives in `torch_neuronx.trace`, in `nrt_execute`, in a replayed snapshot or in a loop",
        "`NotImplementedError`.",
    ),
    ('`torch.Generator(device="xla")`', "PyTorch's `RuntimeError`. Pass a CPU generator instead."),
    ("`byteps.tensorflow`, `byteps.keras`, `byteps.mxnet`", "The import raises `NotImplementedError`."),
    ("BytePS's `dist_launcher.py`", "It is not shipped. Run `bpslaunch` on each host."),
    (
        "Loading a saved model from C++ (LibTorch); the C runtime library",
        "There is no native library to link.",
    ),
    ("Running a NEFF or a saved model from the real SDK", "`NotImplementedError`, which names it as AWS's."),
    ("Sparse, nested and quantised tensors", "`NotImplementedError`."),
    (
        "Operators with no lowering, and unknown custom calls in HLO",
        "`NotImplementedError`, at the user's line.",
    ),
]

BEHAVIOURS = {
    "Numerics": [
        ("By default, fp32 inputs of matmuls and convolutions are rounded to bf16; sums are fp32.", MANUAL),
        ("Inputs and outputs keep their types under every cast.", MANUAL),
        ("Inside a graph, int64 is int32 and fp64 is fp32. A value that loses bits gives a warning.", MANUAL),
        (
            "`--auto-cast=all` rounds after each HLO operator, but leaves scalars and constants alone.",
            INFERRED,
        ),
        ("`fp8_e4m3` ends at 240, and larger values become NaN.", MANUAL),
        ("One PyTorch operator on bf16 or fp16 tensors computes in fp32 and rounds once.", INFERRED),
        (
            "Stochastic rounding covers every narrow float, but not a trace's weights, uploads or loops.",
            INFERRED,
        ),
        ("A random operator draws once, at trace time, so every call repeats the numbers.", LOG),
        ("Subnormal fp32 numbers count as zero.", INFERRED),
        (
            "An infinity in a matmul's input gives IEEE results and a warning on Trn1 and Inf2, where the "
            "device may give NaN throughout. It is seen if it comes from a constant or shows in an output.",
            DEPARTURE,
        ),
        (
            "Indexing an int64 tensor gives the right values; the device has been seen to garble them.",
            DEPARTURE,
        ),
    ],
    "Compiling": [
        ("A bad flag exits with 2, and a graph that cannot be compiled with 70.", LOG),
        ("A graph whose predicted working memory does not fit a core fails with `XCG815`.", LOG),
        (
            "A graph over the compiler's 5,000,000 instructions compiles; `check` and `predict` warn.",
            DEPARTURE,
        ),
        ("A refused operator whose result is never used does no harm.", INFERRED),
        (
            "A shape that depends only on constants, such as `x[buffer > 0]`, is fixed and so compiles.",
            INFERRED,
        ),
        ("`trace` reads `NEURON_CC_FLAGS` too, ahead of `compiler_args`.", INFERRED),
        ("A CPU tensor that meets a traced one becomes a constant; torch-xla may refuse it.", INFERRED),
        ("Reading a value while tracing (`item`, `bool`, `cpu`) freezes it, with a warning.", MANUAL),
        ("`neuron-packager` has `info` and `unpack`; their output is our own.", INFERRED),
    ],
    "Lazy execution": [
        ("A step is one graph of all live pending tensors; reading a tensor runs its graph alone.", MANUAL),
        ("Shapes, types and the order of operators identify a graph. Values and seeds do not.", MANUAL),
        (
            "Python numbers in arithmetic, comparisons and fills are inputs, but for the integers -1 to 1, "
            "and for 0.0 and 1.0 outside arithmetic. Other operators' numbers, and sizes, are constants.",
            INFERRED,
        ),
        ("A CPU tensor is refused by matmuls, convolutions, `cat` and `nll_loss`.", LOG),
        ("`embedding` takes indices from the CPU; we add a warning, since some releases do not.", MANUAL),
        ("Elsewhere a CPU tensor is uploaded; torch-xla does that for scalars and indices alone.", DEPARTURE),
        ("Tied weights stay tied after `.to(device)`; torch-xla parts them.", DEPARTURE),
        ("Reading a view of a computed tensor costs no graph.", DEPARTURE),
        ("After a change of `NEURON_CC_FLAGS` or the cache, a known graph is compiled again.", DEPARTURE),
        ("Once a graph has failed, later steps leave its tensors out and so can succeed.", DEPARTURE),
        ("Optimizers take `fused=True`, which transformers 5 sets; torch-xla 2.7 refuses it.", DEPARTURE),
    ],
    "The compile cache": [
        ("An entry's name, its log lines, and the replay of a failure until it is retried.", MANUAL),
        ("An entry's files, and the commands `scan`, `scan-with-failed` and `clear-neffs`.", LOG),
        ("`--cache_dir=X` means `X`, unless an older release's `X/neuron-compile-cache` exists.", INFERRED),
        (
            "Entries are evicted only under `--cache_size` or `--cache_ttl`, which Neuron has dropped.",
            INFERRED,
        ),
        (
            "Only the compiler's refusal is cached; the device also caches a Ctrl-C or a host fault.",
            DEPARTURE,
        ),
        (
            "A lock ends with its holder, or after ten minutes; on the device, waiters wait for ever.",
            DEPARTURE,
        ),
        ("`clean` removes localneuron's entries alone, not the whole folder.", DEPARTURE),
        ("New files follow the umask, so sharing a folder takes its owner's consent.", DEPARTURE),
        ("A script logs the cache's lines to stderr, not stdout.", DEPARTURE),
        ("S3 credentials are never taken from the EC2 metadata service.", DEPARTURE),
        (
            "`neuron_parallel_compile` has one worker for each CPU, and never empties its work folder.",
            DEPARTURE,
        ),
        ("`NEURON_PARALLEL_COMPILE_MAX_RETRIES` has no effect outside `neuron_parallel_compile`.", DEPARTURE),
        ("`neuron_xla_compile` ignores the input and output aliases of the module it is given.", DEPARTURE),
        ("`neuron_xla_wlo_compile` changes no layout: its second result is empty.", INFERRED),
        ("There is no PJRT plugin; the C API version in `supported_clients` is nominal.", INFERRED),
    ],
    "Dumps and snapshots": [
        ("The names of snapshots, the callback, and the files of `NEURON_FRAMEWORK_DEBUG`.", MANUAL),
        ("A snapshot's content is localneuron's own, and the real SDK's cannot be replayed.", DEPARTURE),
        ("The callback's `execution_count` starts at 0.", INFERRED),
        ("`NEURON_DUMP_HLO_SNAPSHOT` works beside `XLA_FLAGS`, and needs no other variable.", DEPARTURE),
        ("Only lazy graphs are dumped; for `trace`, use `compiler_workdir`.", INFERRED),
    ],
    "torch_xla": [
        ("`torch.autocast` follows torch-xla's lists under `xla`, and CUDA's under `cuda`.", MANUAL),
        ("The members of torch-xla's autocast lists.", INFERRED),
        ("`torch.manual_seed` does not seed the device's generator.", INFERRED),
        ("With one worker, `xm.all_reduce` leaves out its `scale`.", INFERRED),
        ("A seed gives other random numbers than on the device.", DEPARTURE),
        (
            "Names that torch-xla 2.7 has removed work with a warning, unless `LOCALNEURON_STRICT=1`.",
            DEPARTURE,
        ),
        ("`torch.utils.checkpoint` works; on the device only `torch_xla`'s own does.", DEPARTURE),
        ('`torch.load(map_location="xla")` works for CPU tensors, which torch-xla refuses.', DEPARTURE),
        ("Device tensors in PyTorch's old, unzipped checkpoint format load on the CPU.", DEPARTURE),
        (
            "A storage's `data_ptr()` gives 0 and a warning, so safetensors takes device tensors. "
            "On the device it raises.",
            DEPARTURE,
        ),
        ("`xm.save` and `xser.save` replace a checkpoint only once the new one is whole.", DEPARTURE),
        ("`MpDeviceLoader` has a `dataset`, which accelerate's `save_state` needs.", DEPARTURE),
        (
            "Metrics are in host time, under their present and their older names. Views have no counter.",
            DEPARTURE,
        ),
        ("Reading a scalar is not counted as `aten::_local_scalar_dense`.", DEPARTURE),
        ("`_XLAC._get_xla_tensors_hlo` and `_get_xla_tensors_text` give StableHLO.", DEPARTURE),
    ],
    "Distributed training": [
        ("The numbers of workers that each instance takes, and the cores that they start from.", MANUAL),
        ("Other numbers fail at the first collective; the wording is ours.", INFERRED),
        ("A node that is not full, or has no EFA, warns and joins a job of several.", DEPARTURE),
        ("Graphs with different numbers of collectives fail with `mismatching number of cc ops`.", LOG),
        ("A job that cannot go on ends with a report; the device waits for ever.", DEPARTURE),
        ("Ranks may run different graphs, as long as their collectives agree.", DEPARTURE),
        ("A graph with a collective also runs the step's earlier ones.", INFERRED),
        ("Narrow floats are reduced in fp32 and rounded once; the device may round at each hop.", INFERRED),
        ("DDP and FSDP work with a warning; Neuron 2.24 does not support them.", DEPARTURE),
        ("FSDP's shards keep their parameters' names.", DEPARTURE),
        ("Under `torchrun`, `xmp.spawn` calls its function in the worker itself.", INFERRED),
    ],
    "BytePS": [
        ("Keys, partitions, the four hashes, mixed mode's share and the timeline's layout.", BYTEPS),
        ("Names are matched by the scheduler, and sums are made in rank order.", NOT_AS_BYTEPS),
        ("A fault ends every role non-zero, and heartbeats are on by default.", NOT_AS_BYTEPS),
        ("`init(lazy=True)` joins in the background, and not at the first transfer.", NOT_AS_BYTEPS),
        ("Credit returns with the pull, and a part that other workers wait for needs none.", NOT_AS_BYTEPS),
        ("A server's scheduling follows the tensors' priority.", MANUAL),
        ("An asynchronous total starts from rank 0's weights.", NOT_AS_BYTEPS),
        ("`broadcast_optimizer_state` takes no step to fill an empty state.", NOT_AS_BYTEPS),
        ("bfloat16, bool and empty tensors can be sent, and PyTorch has lossy compressors.", NOT_AS_BYTEPS),
    ],
    "Running": [
        ("A gather or scatter index out of range fails the execution with status 1006.", MANUAL),
        ("A wrong input shape gives `Incorrect tensor shape at input #N`.", LOG),
        ("A wrong input dtype fails; the wording is ours.", INFERRED),
        (
            "A NaN in an output fails `nrt_execute` with status 1003, and is returned to PyTorch as it is.",
            LOG,
        ),
        (
            "Inf2 and Trn1 run each other's NEFFs. Another core version, or another LNC size, is refused.",
            INFERRED,
        ),
        ("A timeout is judged on predicted device time, and so comes at once.", DEPARTURE),
        ("A NEFF's hash is always checked; the device checks it only on request.", DEPARTURE),
        ("A numerical error or an injected fault does not stick to later executions.", DEPARTURE),
        ("Log lines go to stderr, and to syslog only on request.", DEPARTURE),
        ("`NEURON_RT_NUM_CORES` needs that many free cores in a row.", INFERRED),
        ("Each physical core sets 96 MiB aside for code, on every chip.", INFERRED),
        ("The layout of the out-of-memory table and of the allocation log is ours.", INFERRED),
        ("The figures of `trn2.3xlarge`, and most PCI addresses outside the 16-device sizes.", INFERRED),
    ],
}

NO_EFFECT = [
    ("`wait` of `_XLAC._xla_sync_multi`", "Its graph has ended when the call returns."),
    (
        "`reset_scope` of `xm.mark_step`; `name` of `torch_xla.compile`",
        "Graphs have no scopes, and are numbered.",
    ),
    (
        "`xr.initialize_cache`; `_XLAC._xla_set_use_full_mat_mul_precision`",
        "Neuron's compile cache and `--auto-cast` decide.",
    ),
    ("`devkind` of `xm.xla_device`; `xm.set_replication`", "A process has one device."),
    ("`pin_layout`; FSDP's `pin_layout_in_collective_ops`", "Collectives always get row-major tensors."),
    (
        "`bucket_cap_mb` of `xm.reduce_scatter_bucketized`; ZeRO-1's `bucket_cap_mb_reduce_scatter`",
        "In StableHLO a reduce-scatter has one operand.",
    ),
    (
        "FSDP's `execute_sharding_on_init`, `optimization_barrier_in_*` and `coalesce_all_gather_ops`",
        "Shards are cut on the CPU, and collectives are never merged or moved.",
    ),
    ("`timeout` of a process group on the `xla` backend", "A job ends by its ranks' states."),
    (
        "`tag` of `xm.rendezvous` and `xm.mesh_reduce`; `join` and `daemon` of `xmp.spawn`",
        "Nor do they have in torch-xla. A hang's report shows the tag.",
    ),
    ("The loaders' `batchdim`, prefetch sizes and thread count", "A batch is read when it is asked for."),
    ("`cache_enabled` of autocast on `xla`", "The compiler merges equal casts."),
    ("`_XLAC._set_ir_debug`", "Every operator keeps its source line."),
    ("`create_subdir` of `neuron_xla_compile`", "The files in `work_dir` are named after their entry."),
    ("`version` of `push_pull`; `context` of `bps.resume`", "Nor do they have in BytePS."),
    ("`device_ids` of BytePS's `DistributedDataParallel`", "The module stays where it is."),
    ("`compression` in asynchronous training, with a warning", "Changes of weights travel as they are."),
    (
        "All arguments of `nrt_init`",
        "Monitors name a process by its command line and its tag.",
    ),
]
