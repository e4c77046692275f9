"""The variables of the compiler, its cache and `neuron_parallel_compile`."""

import os
import shlex

from localneuron.settings.declare import (
    Setting,
    free_text,
    switch,
    whole,
)
from localneuron.settings.own import RELEASE

CC_FLAGS = Setting[list[str]](
    "NEURON_CC_FLAGS",
    shlex.split,
    "compiler flags, quoted as in a shell",
    [],
    "Compiler flags. `compiler_args` come after them, and so win.",
)
FUSE_SOFTMAX = switch("NEURON_FUSE_SOFTMAX", "No effect: softmax is always computed in fp32.")
CUSTOM_SILU = switch("NEURON_CUSTOM_SILU", "No effect: SiLU is always computed in fp32.")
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


def compile_context() -> tuple[str | None, ...]:
    """The settings that decide, beside the graph itself, what a just-in-time compile gives."""
    return tuple(os.environ.get(s.name) for s in (CC_FLAGS, COMPILE_CACHE_URL, EXTRACT_GRAPHS_ONLY, RELEASE))


# neuron_parallel_compile's
PARALLEL_COMPILE = switch("NEURON_PARALLEL_COMPILE", "Set in a trial run, for the script to test.")
TRIAL_REPORT = free_text(
    "NEURON_PARALLEL_COMPILE_CACHE_PATH_LOG",
    "a file",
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
