"""The variables of the Neuron runtime."""

import math
from dataclasses import replace

from localneuron.settings.declare import (
    Setting,
    between,
    boolean,
    consecutive,
    duration,
    ignored,
    index_ranges,
    one_of,
    switch,
    whole,
)
from localneuron.settings.torch_xla import DOWNCAST_BF16, USE_BF16


def _cores_in_groups(text: str) -> int:
    total = 0
    for group in text.lower().split(","):
        factors = group.split("x")
        if len(factors) > 2 or not all(factor.strip().isdecimal() and int(factor) for factor in factors):
            raise ValueError(f"{group!r} is neither a size above 0 nor of the form <groups>x<size>")
        total += math.prod(map(int, factors))
    return total


# Which cores a process takes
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

# Loading and executing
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

# Logging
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

# Accepted, and without effect
for _name in ("NEURON_RT_ASYNC_SENDRECV_EXPERIMENTAL_ENABLED", "NEURON_RT_ASYNC_SENDRECV_BOOTSTRAP_PORT"):
    ignored(_name, "sending between cores outside a graph is not built")
for _name in ("NEURON_RT_ONE_TMPBUF_PAGE_SIZE_MB", "NEURON_SCRATCHPAD_PAGE_SIZE"):
    ignored(_name, "the scratchpad is counted in bytes, not pages")
ignored("NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS", "an execution has ended when its call returns")
ignored("NEURON_RT_RESET_CORES", "a core always starts clean")
ignored("NEURON_RT_LOW_LATENCY_TASKS_CPU_AFFINITY", "host threads are not pinned")
for _name in ("FI_EFA_FORK_SAFE", "FI_EFA_USE_DEVICE_RDMA", "FI_PROVIDER"):
    ignored(_name, "there is no EFA device")
ignored("NEURON_MAX_NUM_INFERS", "Inf1's executions are not queued")
ignored("NEURON_RTD_USE_SHM", "the runtime has no daemon")
