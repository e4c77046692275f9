"""The variables of torch-xla's lazy device, with those of its dumps and snapshots."""

import shlex
from typing import NamedTuple

from localneuron.settings.declare import Setting, boolean, free_text, ignored, one_of, positive, switch, whole


class DumpFlags(NamedTuple):
    dump_to: str | None = None
    snapshots: bool = False
    as_text: bool = False
    as_proto: bool = False


def _dump_flags(text: str) -> DumpFlags:
    given = {name: value for name, _, value in (word.partition("=") for word in shlex.split(text))}
    switches = (f"--xla_dump_hlo_{name}" for name in DumpFlags._fields[1:])
    return DumpFlags(given.get("--xla_dump_to"), *(boolean(given.get(s, "0") or "1") for s in switches))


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
HUB_KERNELS = free_text(
    "USE_HUB_KERNELS",
    "0 or 1",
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
ignored("XLA_USE_32BIT_LONG", "the compiler decides how wide int64 is")
ignored("XLA_USE_DUMMY_STORE", "the init method `xla://` opens no store of its own")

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
SAVE_TENSORS_FILE = free_text(
    "XLA_SAVE_TENSORS_FILE", "a file", "Append each executed graph to this name with `.0` added."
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
DEBUG_FILE = free_text("PT_XLA_DEBUG_FILE", "a file", "Append that there, and not to stderr.")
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
COMPARATOR_FOLDER = free_text(
    "MODELCMP_SAVEDIR", "a folder", "Where `torch_xla.debug.model_comparator` saves tensors."
)
METRICS_FILE = free_text(
    "XLA_METRICS_FILE",
    "a file, STDOUT or STDERR",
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
