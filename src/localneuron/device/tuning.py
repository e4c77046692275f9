"""The environment variables that tune the device's speed or memory, and that the predictions leave out."""

import os

from localneuron import differences, settings
from localneuron.device.simulation import Simulation
from localneuron.errors import warn
from localneuron.runtime_log import log

TUNING_VARIABLE = differences.IgnoredOption(
    "The variables that tune the compiler or the runtime, such as `NEURON_FUSE_SOFTMAX`, "
    "`NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS` and `NEURON_SCRATCHPAD_PAGE_SIZE`",
    "They change the device's speed or memory, and the predictions do not model that.",
)

differences.NotBuilt(
    "The scratchpad's pages, and the private scratchpad of a value that is larger than a page",
    "The scratchpad is counted in bytes, whatever `NEURON_SCRATCHPAD_PAGE_SIZE` says.",
)

_ASYNC = "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS"
_PAGE_SIZES = ("NEURON_RT_ONE_TMPBUF_PAGE_SIZE_MB", "NEURON_SCRATCHPAD_PAGE_SIZE")

# Each with the value that is the same as leaving it unset.
_USUAL = {
    "NEURON_CUSTOM_SILU": "0",
    "NEURON_FUSE_SOFTMAX": "0",
    "NEURON_MAX_NUM_INFERS": "",
    _ASYNC: "0",
    "NEURON_RT_LOW_LATENCY_TASKS_CPU_AFFINITY": "",
    **dict.fromkeys(_PAGE_SIZES, ""),
    "NEURON_TRANSFER_ALL_PARAMETERS_WITH_STATIC_RING": "0",
    "NEURON_TRANSFER_WITH_STATIC_RING_OPS": "",
    "XLA_DENSE_GATHER_FACTOR": "",
    "XLA_TRANSFER_SEED_ASYNC": "0",
}


class _AsyncWarning:
    """The runtime's warning about implicit asynchronous execution. A simulation makes it only once."""

    def __init__(self, simulation: Simulation) -> None:
        release = simulation.release
        outcome = "is deprecated" if release.has_async_execution else "has been removed, and has no effect"
        log("WARN", "NRT", "nrt_init", f"{_ASYNC} {outcome}")
        warn(
            f"{_ASYNC} {outcome}",
            cause=f"Neuron {release.name} has the explicit asynchronous calls in its place",
            fix="Unset it.",
        )


def _chooses_page_size(simulation: Simulation) -> bool:
    """Whether the scratchpad is contiguous, which it cannot be where two logical cores share memory."""
    instance = simulation.instance
    is_alone = instance.cores_per_device == instance.chip.memory_banks
    return (
        simulation.release.chooses_scratchpad_page_size and is_alone and settings.CONTIGUOUS_SCRATCHPAD.get()
    )


def note_tuning(simulation: Simulation) -> None:
    release = simulation.release
    for name, usual in _USUAL.items():
        if os.environ.get(name, "").strip() in ("", usual):
            continue
        if name == _ASYNC and release.warns_of_async_execution:
            simulation.cache(_AsyncWarning)
        # What the device ignores too is not missing from a prediction.
        is_gone = name == _ASYNC and not release.has_async_execution
        if not is_gone and not (name in _PAGE_SIZES and _chooses_page_size(simulation)):
            TUNING_VARIABLE.note(name)
