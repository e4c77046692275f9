"""The variables that the runtime gained after the first release."""

from localneuron.settings.declare import Setting, between, boolean, switch

FAIL_ON_NAN = switch("NEURON_FAIL_ON_NAN", "From 2.25, a NaN in an output fails its execution.")
NUMERICAL_ERRORS_VERBOSITY = Setting(
    "NEURON_RT_NUMERICAL_ERRORS_VERBOSITY",
    str.lower,
    "critical, or any other level",
    "none",
    "At `critical`, the same as `NEURON_FAIL_ON_NAN=1`.",
)
OOM_LOG = Setting(
    "NEURON_RT_ENABLE_DEVICE_MEMORY_OOM_LOG",
    boolean,
    "0 or 1",
    True,
    "From 2.31, 0 leaves the table of memory use out of the log when an allocation fails.",
)
CONTIGUOUS_SCRATCHPAD = Setting(
    "NEURON_RT_CONTIGUOUS_SCRATCHPAD",
    boolean,
    "0 or 1",
    True,
    "From 2.31, 0 makes the runtime heed `NEURON_SCRATCHPAD_PAGE_SIZE` again.",
)
SOCKET_TIMEOUT = Setting[int | None](
    "NEURON_CCOM_SOCK_TIMEOUT",
    between(0, 2**31 - 1),
    "a number of seconds",
    None,
    "A rank warns each time that it has waited so long, but at least 10 s. Unset, 120, and 240 from 2.33.",
)
