"""localneuron's own variables, which the real SDK lacks."""

from typing import NamedTuple

from localneuron.settings.declare import Setting, boolean, free_text, one_of, positive, switch, whole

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


INSTANCE = free_text(
    "LOCALNEURON_INSTANCE",
    "an instance type",
    "The simulated instance; unset, trn1.32xlarge, and from release 2.33 trn2.48xlarge.",
)
RELEASE = free_text(
    "LOCALNEURON_RELEASE",
    "a release of the Neuron SDK, or latest",
    "The simulated release. Unset, 2.24, or the newest in a program that imports `nki`.",
)
IMPLIED_RELEASE = free_text(
    "LOCALNEURON_IMPLIED_RELEASE",
    "a release of the Neuron SDK",
    "Set by `import nki` where no release is named. Unlike a named release, it hides no package.",
)
HOME = free_text(
    "LOCALNEURON_HOME",
    "a folder",
    "The state folder; unset, `/tmp/localneuron-<uid>`. Processes that share it can share an instance.",
)
FAULT = Setting[FaultPlan | None](
    "LOCALNEURON_FAULT",
    _fault_plan,
    f"KIND[,execution=N][,core=N][,times=N], where KIND is one of {', '.join(FAULT_KINDS)}",
    None,
    "Make an execution fail with a hardware fault, to test error handling.",
)
PRICES = free_text(
    "LOCALNEURON_PRICES", "a CSV or JSON file", "Hourly prices, in place of the built-in ones."
)
JOURNAL = free_text(
    "LOCALNEURON_JOURNAL",
    "a folder",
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
OVERLAY = free_text(
    "LOCALNEURON_OVERLAY",
    "a folder",
    "Set in a dry run and a trial run. Their changes to your files go there, and are then thrown away.",
)
OVERLAY_GUARD = switch(
    "LOCALNEURON_OVERLAY_GUARD", "Set in such a run if a seccomp filter sends its changes to that folder."
)
DUMP_PASSES = free_text(
    "LOCALNEURON_DUMP_PASSES", "a folder", "Write the graph there after each compiler pass."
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
JOB_SECRET = free_text(
    "LOCALNEURON_JOB_SECRET",
    "a long random text",
    "Only a process that has it can join the job. Unset, ranks share a secret through the state folder.",
)

HOST_CACHE = free_text(
    "LOCALNEURON_HOST_CACHE",
    "a folder",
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
ANALYSIS_FOLDER = free_text(
    "LOCALNEURON_ANALYSIS_FOLDER",
    "a folder",
    "Set by `neuron_parallel_compile --command analyze`: a trial run's graphs go there, not to the cache.",
)
