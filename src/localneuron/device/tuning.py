"""The environment variables that tune the device's speed or memory, and that the predictions leave out."""

import os

from localneuron import differences

TUNING_VARIABLE = differences.IgnoredOption(
    "The variables that tune the compiler or the runtime, such as `NEURON_FUSE_SOFTMAX`, "
    "`NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS` and `NEURON_SCRATCHPAD_PAGE_SIZE`",
    "They change the device's speed or memory, and the predictions do not model that.",
)

# Each with the value that is the same as leaving it unset.
_USUAL = {
    "NEURON_CUSTOM_SILU": "0",
    "NEURON_FUSE_SOFTMAX": "0",
    "NEURON_MAX_NUM_INFERS": "",
    "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS": "0",
    "NEURON_RT_LOW_LATENCY_TASKS_CPU_AFFINITY": "",
    "NEURON_RT_ONE_TMPBUF_PAGE_SIZE_MB": "",
    "NEURON_SCRATCHPAD_PAGE_SIZE": "",
    "NEURON_TRANSFER_ALL_PARAMETERS_WITH_STATIC_RING": "0",
    "NEURON_TRANSFER_WITH_STATIC_RING_OPS": "",
    "XLA_DENSE_GATHER_FACTOR": "",
    "XLA_TRANSFER_SEED_ASYNC": "0",
}


def note_tuning() -> None:
    for name, usual in _USUAL.items():
        if os.environ.get(name, "").strip() not in ("", usual):
            TUNING_VARIABLE.note(name)
