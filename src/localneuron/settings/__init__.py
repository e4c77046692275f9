"""Every environment variable that is read, declared once: the core's here, and an area's in its module."""

import importlib
import math
import os
import pkgutil
import shlex
from dataclasses import replace
from typing import NamedTuple

from localneuron.errors import SettingError
from localneuron.settings.declare import ALL as ALL
from localneuron.settings.declare import Setting as Setting
from localneuron.settings.declare import (
    address,
    boolean,
    consecutive,
    duration,
    ignored,
    index_ranges,
    one_of,
    port,
    positive,
    switch,
    whole,
)
from localneuron.settings.declare import temporarily as temporarily


def _cores_in_groups(text: str) -> int:
    total = 0
    for group in text.lower().split(","):
        factors = group.split("x")
        if len(factors) > 2 or not all(factor.strip().isdecimal() and int(factor) for factor in factors):
            raise ValueError(f"{group!r} is neither a size above 0 nor of the form <groups>x<size>")
        total += math.prod(map(int, factors))
    return total


FAULT_KINDS = ("sram", "hbm", "dma", "collectives", "timeout", "numerical")


class FaultPlan(NamedTuple):
    """Fail `times` executions in a row, from number `execution` on, counting only those on `core`."""

    kind: str
    execution: int = 1
    core: int | None = None
    times: int = 1


def _fault_plan(text: str) -> FaultPlan:
    kind, *options = text.split(",")
    values = {}
    for option in options:
        name, _, value = option.partition("=")
        name = one_of("execution", "core", "times")(name.strip())
        values[name] = whole(value)
        if name != "core" and not values[name]:
            raise ValueError(f"{name} starts at 1")
    return FaultPlan(one_of(*FAULT_KINDS)(kind.strip()), **values)


class DumpFlags(NamedTuple):
    dump_to: str | None = None
    snapshots: bool = False
    as_text: bool = False
    as_proto: bool = False


def _dump_flags(text: str) -> DumpFlags:
    given = {name: value for name, _, value in (word.partition("=") for word in shlex.split(text))}
    switches = (f"--xla_dump_hlo_{name}" for name in DumpFlags._fields[1:])
    return DumpFlags(given.get("--xla_dump_to"), *(boolean(given.get(s, "0") or "1") for s in switches))


# localneuron's own
INSTANCE = Setting[str | None](
    "LOCALNEURON_INSTANCE",
    str,
    "an instance type",
    None,
    "The simulated instance; unset, trn1.32xlarge, and from release 2.33 trn2.48xlarge.",
)
RELEASE = Setting[str | None](
    "LOCALNEURON_RELEASE",
    str,
    "a release of the Neuron SDK, or latest",
    None,
    "The simulated release. Unset, 2.24, or the newest in a program that imports `nki`.",
)
IMPLIED_RELEASE = Setting[str | None](
    "LOCALNEURON_IMPLIED_RELEASE",
    str,
    "a release of the Neuron SDK",
    None,
    "Set by `import nki` where no release is named. Unlike a named release, it hides no package.",
)
HOME = Setting[str | None](
    "LOCALNEURON_HOME",
    str,
    "a folder",
    None,
    "The state folder; unset, `/tmp/localneuron-<uid>`. Processes that share it can share an instance.",
)
FAULT = Setting[FaultPlan | None](
    "LOCALNEURON_FAULT",
    _fault_plan,
    f"KIND[,execution=N][,core=N][,times=N], where KIND is one of {', '.join(FAULT_KINDS)}",
    None,
    "Make an execution fail with a hardware fault, to test error handling.",
)
PRICES = Setting[str | None](
    "LOCALNEURON_PRICES", str, "a CSV or JSON file", None, "Hourly prices, in place of the built-in ones."
)
JOURNAL = Setting[str | None](
    "LOCALNEURON_JOURNAL",
    str,
    "a folder",
    None,
    "Set by `localneuron check` and the pytest plugin. Each process notes there what it does on the device.",
)
LAUNCHED = Setting[str | None](
    "LOCALNEURON_LAUNCHED",
    one_of("named", "default"),
    "named or default",
    None,
    "Set by `localneuron run` and `check`, to say whether the user named the instance. Python programs then "
    "see the driver's files.",
)
DRY = switch("LOCALNEURON_DRY", "Set by `localneuron check --dry`. Every execution gives zeros.")
OVERLAY = Setting[str | None](
    "LOCALNEURON_OVERLAY",
    str,
    "a folder",
    None,
    "Set in a dry run and a trial run. Their changes to your files go there, and are then thrown away.",
)
OVERLAY_GUARD = switch(
    "LOCALNEURON_OVERLAY_GUARD", "Set in such a run if a seccomp filter sends its changes to that folder."
)
DUMP_PASSES = Setting[str | None](
    "LOCALNEURON_DUMP_PASSES", str, "a folder", None, "Write the graph there after each compiler pass."
)
THREADS = Setting[int | None](
    "LOCALNEURON_THREADS",
    positive,
    "a number of threads",
    None,
    "Host threads that compute a graph. Unset, it follows `OMP_NUM_THREADS`, else a node's workers share "
    "the CPUs. Among several workers, `OMP_NUM_THREADS=1` counts as unset, since `torchrun` sets that.",
)
HOST_BF16 = Setting[bool | None](
    "LOCALNEURON_HOST_BF16",
    boolean,
    "0 or 1",
    None,
    "Hand bf16 matrices to the host as they are. Unset, it is on where the CPU has bf16 instructions.",
)
INTERPRETED_STEPS = Setting(
    "LOCALNEURON_INTERPRETED_STEPS",
    whole,
    "a number of steps",
    5,
    "The first steps of a training run, which run from prebuilt kernels and wait for no build; unset, 5.",
)
HOST_ROUTINES = Setting[str | None](
    "LOCALNEURON_HOST_ROUTINES",
    one_of("avx2", "off"),
    "avx2 or off",
    None,
    "Keep the host's code to AVX2, or leave all matmuls and convolutions to XLA.",
)
ANY_WORLD_SIZE = switch(
    "LOCALNEURON_ANY_WORLD_SIZE",
    "Run a number of workers, or cores, that the device refuses. It warns, and `check` reports an error.",
)
JOB_SECRET = Setting[str | None](
    "LOCALNEURON_JOB_SECRET",
    str,
    "a long random text",
    None,
    "Only a process that has it can join the job. Unset, ranks share a secret through the state folder.",
)

HOST_CACHE = Setting[str | None](
    "LOCALNEURON_HOST_CACHE",
    str,
    "a folder",
    None,
    "Where the host's machine code for cached graphs is kept; unset, `localneuron/executables` in "
    "`XDG_CACHE_HOME`.",
)
HOST_CACHE_MB = Setting(
    "LOCALNEURON_HOST_CACHE_MB",
    whole,
    "a number of MiB, or 0 to keep none",
    2048,
    "The most machine code that is kept; unset, 2048. The least recently used goes first.",
)
XDG_CACHE_HOME = Setting("XDG_CACHE_HOME", str, "a folder", "~/.cache", "The user's folder for caches.")
ANALYSIS_FOLDER = Setting[str | None](
    "LOCALNEURON_ANALYSIS_FOLDER",
    str,
    "a folder",
    None,
    "Set by `neuron_parallel_compile --command analyze`: a trial run's graphs go there, not to the cache.",
)

# The compiler's
CC_FLAGS = Setting[list[str]](
    "NEURON_CC_FLAGS",
    shlex.split,
    "compiler flags, quoted as in a shell",
    [],
    "Compiler flags. `compiler_args` come after them, and so win.",
)
FUSE_SOFTMAX = switch("NEURON_FUSE_SOFTMAX", "No effect: softmax is always computed in fp32.")
CUSTOM_SILU = switch("NEURON_CUSTOM_SILU", "No effect: SiLU is always computed in fp32.")

# The lazy device's
USE_BF16 = switch("XLA_USE_BF16", "Hold float and double tensors as bf16, and round stochastically.")
DOWNCAST_BF16 = switch(
    "XLA_DOWNCAST_BF16", "Hold float tensors as bf16 and double ones as fp32, and round stochastically."
)
SYNC_WAIT = switch("XLA_SYNC_WAIT", "Every step has ended when `mark_step` returns.")
PARAM_ALIASING = Setting(
    "XLA_ENABLE_PARAM_ALIASING",
    boolean,
    "0 or 1",
    True,
    "At 0, a step updates no tensor in place, and so needs memory for the old values and the new.",
)
DISABLE_FUNCTIONALIZATION = Setting(
    "XLA_DISABLE_FUNCTIONALIZATION",
    boolean,
    "0 or 1",
    True,
    "At 0, torch-xla lowers a few more operators, and refuses some changes to the shape of a view.",
)
EAGER_DEBUG_MODE = switch(
    "NEURON_USE_EAGER_DEBUG_MODE", "Compile and execute each operator at once. Set it before the import."
)
EAGER_MODE = switch("XLA_USE_EAGER_DEBUG_MODE", "`import torch_xla` turns its eager mode on.")
NUM_RECENT_MODELS_TO_KEEP = Setting(
    "NEURON_NUM_RECENT_MODELS_TO_KEEP",
    whole,
    "a number of graphs, or 0 for all",
    0,
    "Keep only this many graphs in device memory. The others are loaded again when needed.",
)
EXTRACT_GRAPHS_ONLY = switch(
    "NEURON_EXTRACT_GRAPHS_ONLY", "Store each graph in the cache uncompiled, and give zeros as its results."
)
COMPILE_CACHE_URL = Setting(
    "NEURON_COMPILE_CACHE_URL",
    str,
    "a folder, or s3://bucket/prefix",
    "/var/tmp/neuron-compile-cache",
    "The persistent cache, unless `--cache_dir` names one.",
)
NUM_DEVICES = Setting[int | None](
    "NEURON_NUM_DEVICES",
    whole,
    "a number of devices",
    None,
    "At 0, `xm.xla_device()` warns and gives the CPU. Else it stands in for `NEURONCORE_NUM_DEVICES`.",
)
CORE_NUM_DEVICES = Setting[int | None](
    "NEURONCORE_NUM_DEVICES",
    positive,
    "a number of workers",
    None,
    "The workers that `xmp.spawn` starts.",
)
PJRT_DEVICE = ignored(
    "PJRT_DEVICE", "the device is always `NEURON`, which `import torch_xla` puts here if unset"
)
HUB_KERNELS = Setting[str | None](
    "USE_HUB_KERNELS",
    str,
    "0 or 1",
    None,
    "Read by transformers, whose downloaded kernels refuse the `xla` device. Unset, our import makes it 0.",
)
GRADIENT_BUCKET_MB = Setting[int | None](
    "ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB",
    whole,
    "a number of MiB, or 0 for no limit",
    None,
    "The most gradients in one all-reduce. Unset, it follows `BUCKET_CAP_MB`.",
)
BUCKET_CAP_MB = Setting(
    "BUCKET_CAP_MB", whole, GRADIENT_BUCKET_MB.legal, 50, "The older name of the variable above; unset, 50."
)
for _name in ("NEURON_TRANSFER_WITH_STATIC_RING_OPS", "NEURON_TRANSFER_ALL_PARAMETERS_WITH_STATIC_RING"):
    ignored(_name, "the time estimate has one kind of transfer")
ignored("XLA_TRANSFER_SEED_ASYNC", "a seed is an input like any other")
ignored("NEURON_MAX_NUM_INFERS", "Inf1's executions are not queued")
ignored("NEURON_RTD_USE_SHM", "the runtime has no daemon")
for _name in "CONTEXT_LENGTH_BUCKETS TOKEN_GEN_BUCKETS QUANT_DTYPE SEND_IP RECV_IP".split():
    ignored(f"NEURON_{_name}", "only an older Neuron backend of vLLM reads it")
ignored("XLA_USE_32BIT_LONG", "the compiler decides how wide int64 is")
ignored("XLA_USE_DUMMY_STORE", "the init method `xla://` opens no store of its own")


def compile_context() -> tuple[str | None, ...]:
    """The settings that decide, beside the graph itself, what a just-in-time compile gives."""
    return tuple(os.environ.get(s.name) for s in (CC_FLAGS, COMPILE_CACHE_URL, EXTRACT_GRAPHS_ONLY, RELEASE))


# neuron_parallel_compile's
PARALLEL_COMPILE = switch("NEURON_PARALLEL_COMPILE", "Set in a trial run, for the script to test.")
TRIAL_REPORT = Setting[str | None](
    "NEURON_PARALLEL_COMPILE_CACHE_PATH_LOG",
    str,
    "a file",
    None,
    "Set in a trial run, which lists there the cache entry of each of its graphs.",
)
MAX_RETRIES = Setting(
    "NEURON_PARALLEL_COMPILE_MAX_RETRIES",
    whole,
    "a number of tries",
    0,
    "`neuron_parallel_compile` tries a graph that fails this many more times.",
)
IGNORE_SCRIPT_ERROR = switch(
    "NEURON_IGNORE_TRAINING_SCRIPT_ERROR_AND_COMPILE", "Compile the graphs of a trial run that failed."
)
DUMP_RESULTS = switch(
    "NEURON_PARALLEL_COMPILE_DUMP_RESULTS",
    "Add timings to the summary, and write it to `neuron_parallel_compile_results_<time>.json`.",
)

# Dumps and snapshots
FRAMEWORK_DEBUG = switch(
    "NEURON_FRAMEWORK_DEBUG", "Write each lazy graph to the current folder as HLO, as text and as a NEFF."
)
XLA_FLAGS = Setting(
    "XLA_FLAGS",
    _dump_flags,
    "XLA's flags, quoted as in a shell",
    DumpFlags(),
    "`--xla_dump_to`, `--xla_dump_hlo_snapshots`, `--xla_dump_hlo_as_text` and `--xla_dump_hlo_as_proto` "
    "dump lazy graphs. The others have no effect, and none reaches the host's XLA.",
)
IR_DEBUG = switch("XLA_IR_DEBUG", "Dumped graphs name each operator's source line. A NEFF always does.")
HLO_DEBUG = switch("XLA_HLO_DEBUG", "The same as `XLA_IR_DEBUG`.")
SAVE_TENSORS_FILE = Setting[str | None](
    "XLA_SAVE_TENSORS_FILE", str, "a file", None, "Append each executed graph to this name with `.0` added."
)
SAVE_TENSORS_FORMAT = Setting(
    "XLA_SAVE_TENSORS_FMT",
    one_of("text", "stablehlo", "hlo", "dot"),
    "text, stablehlo, hlo or dot",
    "text",
    "The form of the graphs in that file. `text` is StableHLO.",
)
DEBUG = switch("PT_XLA_DEBUG", "The same as `PT_XLA_DEBUG_LEVEL=2`.")
DEBUG_LEVEL = Setting[int | None](
    "PT_XLA_DEBUG_LEVEL",
    whole,
    "0, 1 or 2",
    None,
    "At 1, a node's master says why each lazy graph is compiled. At 2, also why each is executed.",
)
DEBUG_FILE = Setting[str | None](
    "PT_XLA_DEBUG_FILE", str, "a file", None, "Append that there, and not to stderr."
)
DEBUG_MAX_FRAME = Setting(
    "PT_XLA_DEBUG_MAX_FRAME", whole, "a number of frames", 8, "How much of the stack that shows; unset, 8."
)
SAVE_GRAPH_FORMAT = Setting(
    "SAVE_GRAPH_FMT",
    one_of("text", "hlo", "dot"),
    "text, hlo or dot",
    "text",
    "The form in which `torch_xla.debug.graph_saver` writes a graph. `text` is StableHLO.",
)
COMPARATOR_FOLDER = Setting[str | None](
    "MODELCMP_SAVEDIR", str, "a folder", None, "Where `torch_xla.debug.model_comparator` saves tensors."
)
METRICS_FILE = Setting[str | None](
    "XLA_METRICS_FILE",
    str,
    "a file, STDOUT or STDERR",
    None,
    "Each `xm.mark_step()` of a node's master appends the metrics report. In a job, the name ends in `.0`.",
)
DUMP_HLO_SNAPSHOT = Setting(
    "NEURON_DUMP_HLO_SNAPSHOT",
    one_of("0", "1", "ON_NRT_ERROR", "ON_NRT_ERROR_CPU", "ON_NRT_ERROR_HYBRID"),
    "0, 1, ON_NRT_ERROR, ON_NRT_ERROR_CPU or ON_NRT_ERROR_HYBRID",
    "0",
    "Snapshot every execution, or only one that fails or gives a NaN. The three `ON_` values act alike.",
)
NC0_ONLY_SNAPSHOT = switch("NEURON_NC0_ONLY_SNAPSHOT", "Take those snapshots on NeuronCore 0 alone.")

# The launchers'
WORLD_SIZE = Setting(
    "WORLD_SIZE", positive, "a number of workers", 1, "Set by `torchrun`. It is `xr.world_size()`."
)
RANK = Setting("RANK", whole, "a worker's number", 0, "Set by `torchrun`. It is `xr.global_ordinal()`.")
LOCAL_RANK = Setting(
    "LOCAL_RANK",
    lambda text: 0 if text == "-1" else whole(text),  # Hugging Face's word for no launcher.
    "a worker's number on its node",
    0,
    "Set by `torchrun`. It is `xr.local_ordinal()`.",
)
LOCAL_WORLD_SIZE = Setting(
    "LOCAL_WORLD_SIZE", positive, "a number of workers", 1, "Set by `torchrun`. The workers on this node."
)
GROUP_RANK = Setting[int | None](
    "GROUP_RANK", whole, "a node number", None, "Set by `torchrun`. Each node is an instance of its own."
)
DMLC_WORKER_ID = Setting[int | None](
    "DMLC_WORKER_ID", whole, "a node number", None, "The node, when `GROUP_RANK` is unset."
)
BYTEPS_LOCAL_RANK = Setting[int | None](
    "BYTEPS_LOCAL_RANK", whole, "a process's number on its worker", None, "Set by `bpslaunch`."
)
BYTEPS_LOCAL_SIZE = Setting[int | None](
    "BYTEPS_LOCAL_SIZE", positive, "a number of processes", None, "Set by `bpslaunch`. Those of this worker."
)
MASTER_ADDR = Setting[str | None](
    "MASTER_ADDR", str, "a host", None, "Set by `torchrun`. The host of its store, or else that of rank 0."
)
MASTER_PORT = Setting[int | None]("MASTER_PORT", port, "a port", None, "Set by `torchrun`. Its store's port.")
USE_AGENT_STORE = switch(
    "TORCHELASTIC_USE_AGENT_STORE", "Set by `torchrun` if its workers may use its store."
)
RESTART_COUNT = Setting(
    "TORCHELASTIC_RESTART_COUNT", whole, "a whole number", 0, "Set by `torchrun`. Each restart is a new job."
)
RT_ROOT_COMM_ID = Setting[tuple[str, int] | None](
    "NEURON_RT_ROOT_COMM_ID",
    address,
    "HOST:PORT, with a free port of rank 0's host",
    None,
    "Where rank 0 listens for the others. Unset, ranks meet in `torchrun`'s store, or else on port 62182.",
)


class LocalWorker(NamedTuple):
    rank: int
    size: int


def local_worker() -> LocalWorker:
    """This process's place among the workers of its node, by whichever launcher started it."""
    for rank, size in ((LOCAL_RANK, LOCAL_WORLD_SIZE), (BYTEPS_LOCAL_RANK, BYTEPS_LOCAL_SIZE)):
        worker = LocalWorker(rank.get() or 0, size.get() or 1)
        if worker.size > 1:
            if worker.rank >= worker.size:
                raise SettingError(
                    f"Invalid value for {rank.name}: '{worker.rank}'",
                    cause=f"{size.name} is {worker.size}",
                    fix=f"Number the workers from 0 to {worker.size - 1}.",
                )
            return worker
    return LocalWorker(0, 1)


# The runtime's: which cores a process takes
VISIBLE_DEVICES = Setting[tuple[range, ...] | None](
    "AWS_NEURON_VISIBLE_DEVICES",
    lambda text: None if text.upper() == "ALL" else index_ranges(text),
    "ALL, or device indexes such as 0, 0,1 or 4-7",
    None,
    "Show only these devices, as a container does. Cores are then numbered from the first of them.",
)
RT_VISIBLE_CORES = Setting[range | None](
    "NEURON_RT_VISIBLE_CORES",
    consecutive,
    "a core index or consecutive ones, such as 3, 3-6, 3,4,5,6 or 3-5,6",
    None,
    "Take exactly these cores. It wins over `NEURON_RT_NUM_CORES`.",
)
RT_NUM_CORES = Setting(
    "NEURON_RT_NUM_CORES",
    whole,
    "a number of cores, or 0 for all",
    0,
    "Take the first run of this many free cores. Unset or 0, a process takes every core.",
)
GROUP_SIZES = Setting(
    "NEURONCORE_GROUP_SIZES",
    _cores_in_groups,
    "group sizes such as 4, 2,2 or 4x1",
    0,
    "Take as many free cores as the groups add up to, unless either variable above is set. "
    "The groups do not steer where models go.",
)
LOGICAL_NC_CONFIG = Setting[int | None](
    "NEURON_LOGICAL_NC_CONFIG",
    lambda text: int(one_of("1", "2")(text)),
    "1 or 2",
    None,
    "Physical cores in a logical one on Trn2; unset, 2. Other instances ignore it.",
)
RT_VIRTUAL_CORE_SIZE = replace(
    LOGICAL_NC_CONFIG,
    name="NEURON_RT_VIRTUAL_CORE_SIZE",
    effect="The same, where `NEURON_LOGICAL_NC_CONFIG` is unset.",
)

# The runtime's: loading and executing
RT_EXEC_TIMEOUT = Setting[float | None](
    "NEURON_RT_EXEC_TIMEOUT",
    duration,
    "a number of seconds",
    None,
    "Fail an execution whose predicted device time is longer. Unset or 0, it is 600 s (30 s on Inf1).",
)
RT_MULTI_INSTANCE_SHARED_WEIGHTS = switch(
    "NEURON_RT_MULTI_INSTANCE_SHARED_WEIGHTS", "Replicas on one memory bank book their weights once."
)
RT_STOCHASTIC_ROUNDING = Setting[bool | None](
    "NEURON_RT_STOCHASTIC_ROUNDING_EN",
    boolean,
    "0 or 1",
    None,
    "Round stochastically, not to nearest. Unset, it is on under `XLA_USE_BF16` and `XLA_DOWNCAST_BF16`.",
)


def rounds_stochastically() -> bool:
    chosen = RT_STOCHASTIC_ROUNDING.get()
    return USE_BF16.get() or DOWNCAST_BF16.get() if chosen is None else chosen


RT_STOCHASTIC_ROUNDING_SEED = Setting(
    "NEURON_RT_STOCHASTIC_ROUNDING_SEED", whole, "a whole number", 0, "The seed of stochastic rounding."
)
RT_DUMP_INPUTS_ON_ERR = Setting(
    "NEURON_RT_DBG_DUMP_INPUTS_ON_ERR",
    whole,
    "an NRT_STATUS number such as 1006, or 0",
    0,
    "Write the inputs of an execution that fails with this status to an `input_dump_*` folder.",
)
RT_VALIDATE_HASH = switch("NEURON_RT_VALIDATE_HASH", "No effect: a NEFF's hash is always checked.")
RT_MEMLOG_MAX_SIZE = Setting(
    "NEURON_RT_DEBUG_MEMLOG_MAX_SIZE",
    lambda text: math.prod(map(whole, text.split("*"))),  # The manual writes the default as a product.
    "a number of entries, or 0 for no log",
    1024 * 1024,
    "Entries kept in the allocation log, which is written as CSV when device memory runs out.",
)

# The runtime's: logging
LOG_COMPONENTS = ("NRT", "NMGR", "TDRV")
LOG_LEVELS = ("QUIET", "ERROR", "WARN", "INFO", "DEBUG", "TRACE")


def _log_level(text: str) -> str:
    return "WARN" if text.upper() == "WARNING" else one_of(*LOG_LEVELS)(text)


RT_LOG_LEVEL = Setting(
    "NEURON_RT_LOG_LEVEL",
    _log_level,
    f"one of {', '.join(LOG_LEVELS)}",
    "ERROR",
    "How much the runtime logs.",
)
RT_LOG_LOCATION = Setting(
    "NEURON_RT_LOG_LOCATION",
    one_of("console", "syslog"),
    "console or syslog",
    "console",
    "Where the runtime logs. The console is standard error.",
)
RT_COMPONENT_LOG_LEVEL = {
    component: Setting[str | None](
        f"NEURON_RT_LOG_LEVEL_{component}",
        _log_level,
        RT_LOG_LEVEL.legal,
        None,
        f"How much {component} logs.",
    )
    for component in LOG_COMPONENTS
}
RT_COMPONENT_LOG_LOCATION = {
    component: Setting[str | None](
        f"NEURON_RT_LOG_LOCATION_{component}",
        lambda text: text.lower() if text.lower() in ("console", "syslog") else text,
        "console, syslog or a file name",
        None,
        f"Where {component} logs.",
    )
    for component in LOG_COMPONENTS
}

# The runtime's: accepted, and without effect
for _name in ("NEURON_RT_ASYNC_SENDRECV_EXPERIMENTAL_ENABLED", "NEURON_RT_ASYNC_SENDRECV_BOOTSTRAP_PORT"):
    ignored(_name, "sending between cores outside a graph is not built")
for _name in ("NEURON_RT_ONE_TMPBUF_PAGE_SIZE_MB", "NEURON_SCRATCHPAD_PAGE_SIZE"):
    ignored(_name, "the scratchpad is counted in bytes, not pages")
ignored("NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS", "an execution has ended when its call returns")
ignored("NEURON_RT_RESET_CORES", "a core always starts clean")
ignored("NEURON_RT_LOW_LATENCY_TASKS_CPU_AFFINITY", "host threads are not pinned")
for _name in ("FI_EFA_FORK_SAFE", "FI_EFA_USE_DEVICE_RDMA", "FI_PROVIDER"):
    ignored(_name, "there is no EFA device")


def declared() -> list[Setting]:
    """Every variable. `ALL` alone lacks those of the areas that nothing has imported yet."""
    for area in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(area.name)
    return ALL
