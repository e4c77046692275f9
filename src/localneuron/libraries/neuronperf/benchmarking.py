"""`benchmark`: try every combination of a model's variants, copies and workers."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil

from localneuron import differences, system
from localneuron.errors import InputError
from localneuron.libraries.neuronperf import copies, metrics, model_index, reporting
from localneuron.libraries.neuronperf.runner import Hook, Job
from localneuron.simulations import current_simulation

_GPU = differences.NotBuilt(
    "NeuronPerf on a GPU",
    "localneuron runs on a CPU. Use the device type `neuron` or `cpu`.",
)
differences.Harmless(
    "NeuronPerf runs at most as many copies as the host has CPUs, or two, and predicts all.", "inferred"
)
_HELD_CORES = differences.PossibleRefusal(
    "NeuronPerf's processes cannot take cores that their caller holds. Here the copies then run as threads.",
    "inferred",
)

Counts = int | Sequence[int] | None

log = logging.getLogger("neuronperf")
DURATION = 120
_LEVELS = (logging.ERROR, logging.INFO, logging.DEBUG)
_MOST_WORKERS = 1024


def set_verbosity(verbosity: int) -> None:
    if not log.handlers:
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(levelname)s:%(name)s:%(message)s"))
        log.propagate = False
    log.setLevel(_LEVELS[max(min(verbosity, 2), 0)])


def counts(name: str, given: Counts, default: Sequence[int], low: int = 1, high: int = 2**31) -> list[int]:
    values = list(default if given is None else given if isinstance(given, Sequence) else [given])
    if not values or not all(isinstance(value, int) and low <= value <= high for value in values):
        raise InputError(f"Invalid {name}", cause=f"{given!r:.80} is not whole numbers from {low} to {high}")
    return values


def examples(inputs: Any, batch_sizes: Counts, known: Sequence[int] = ()) -> dict[int, Any]:
    """Map each batch size to its example. `inputs` is a list with one for each, or a single example."""
    each = inputs if isinstance(inputs, list) else [inputs]
    sizes = counts("batch_sizes", batch_sizes, known if len(known) == len(each) else [1])
    if len(sizes) != len(each):
        fix = "Give a list with an example for each, and a model's several inputs as a tuple."
        cause = f"there are {len(each)} examples for the batch sizes {sizes}"
        raise InputError("The inputs do not match the batch sizes", cause=cause, fix=fix)
    return dict(zip(sizes, each, strict=True))


def _variants(
    filename: str, inputs: Any, batch_sizes: Counts, pipeline_sizes: Counts, levels: Counts
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each compiled model that was asked for, with its example."""
    if filename.lower().endswith(model_index.MODEL_INDEX_SUFFIX):
        index = model_index.load(filename)
        by_size = examples(
            inputs, batch_sizes, list(dict.fromkeys(c["batch_size"] for c in index["model_configs"]))
        )
        asked = {"batch_size": list(by_size), "pipeline_size": pipeline_sizes, "performance_level": levels}
        index = model_index.filter(index, **asked)
        if not index["model_configs"]:
            raise InputError(f"No model in {filename} matches", cause=f"the call asks for {asked}")
    else:
        by_size = examples(inputs, batch_sizes)
        choices = (
            by_size,
            counts("pipeline_sizes", pipeline_sizes, [1]),
            counts("performance_levels", levels, [3], 0, 3),
        )
        created = [model_index.create(filename, None, *choice) for choice in itertools.product(*choices)]
        index = created[0] | {"model_configs": [each["model_configs"][0] for each in created]}
    for config in index["model_configs"]:
        named = {"model_name": index["model_name"], "model_filename": config["filename"]}
        yield named | {key: config[key] for key in model_index.DEFAULTS}, by_size[config["batch_size"]]


@contextmanager
def _watching_host(interval: float) -> Iterator[list[tuple[float, float]]]:
    """Sample the host's CPU and memory use, in percent."""
    samples, ended = [], threading.Event()

    def watch() -> None:
        psutil.cpu_percent()
        while True:
            is_last = ended.wait(interval)
            samples.append((psutil.cpu_percent(), psutil.virtual_memory().percent))
            if is_last:
                return

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield samples
    finally:
        ended.set()
        thread.join()


def _run(job: Job, in_processes: bool, stats_interval: float) -> dict[str, Any]:
    config = job.config
    # A laptop cannot hold a process for each of 32 cores. The prediction is still for them all.
    count = config["n_models"]
    if config["device_type"] == "neuron":
        count = min(count, max(len(system.cpus()), 2))
    result = {"config": config, "host_models": count, "metrics": job.metrics, "outcomes": [], "error": ""}
    log.info("Benchmarking %s", ", ".join(f"{key}={value}" for key, value in config.items() if value))
    with _watching_host(stats_interval) as result["host"]:
        try:
            result["outcomes"] = (copies.in_processes if in_processes else copies.in_threads)(job, count)
        except copies.CopyFailed as failure:
            log.error("Benchmarking %s failed:\n%s", config["model_filename"], failure)
            result["error"] = str(failure)
    return result


def benchmark(
    load_fn: Callable[..., Any],
    model_filename: str | os.PathLike[str],
    inputs: Any,
    batch_sizes: Counts = None,
    duration: float = DURATION,
    n_models: Counts = None,
    pipeline_sizes: Counts = None,
    performance_levels: Counts = None,
    workers_per_model: Counts = None,
    env_setup_fn: Hook = None,
    setup_fn: Hook = None,
    preprocess_fn: Hook = None,
    postprocess_fn: Hook = None,
    dataset_loader_fn: Hook = None,
    multiprocess: bool = True,
    multiinterpreter: bool = False,
    return_timers: bool = False,
    stats_interval: float = 0.5,
    device_type: str = "neuron",
    cost_per_hour: float | None = None,
    model_name: str | None = None,
    verbosity: int = 1,
    *,
    max_infers: int | None = None,
    max_duration: float | None = None,
    eval_metrics: str | Sequence[str] | None = None,
    eval_target_col: int = -1,
    multiprocessing: bool | None = None,
) -> list[dict[str, Any]]:
    """Return a report for each combination. One that fails is logged, and has the status "error".

    `max_duration` and `multiprocessing` are the manual's names for `duration` and `multiprocess`.
    """
    set_verbosity(verbosity)
    duration = duration if max_duration is None else max_duration
    in_processes = multiinterpreter or (multiprocess if multiprocessing is None else multiprocessing)
    if (device_type := device_type.lower()) in ("cuda", "gpu"):
        raise _GPU.error("NeuronPerf on a GPU is not built", cause="it runs on neuron and on cpu")
    if device_type not in ("neuron", "cpu"):
        raise InputError("Invalid device_type", cause=f"{device_type!r} is neither neuron nor cpu")
    if not (duration >= 0 and stats_interval > 0 and (max_infers or 0) >= 0):
        raise InputError("Invalid limit", cause="a duration, an interval or a count is negative")
    if 0 < duration < DURATION and not max_infers:
        log.warning("Results may be unreliable with a duration under %d s.", DURATION)
    if in_processes and device_type == "neuron" and current_simulation().cores.held:
        _HELD_CORES.warn(
            "This process holds NeuronCores, so the copies run in it as threads",
            cause="on the device, NeuronPerf's processes could not take the cores that their parent has",
            fix="Trace and load in another script, or pass multiprocess=False.",
        )
        in_processes = False
    scorers = metrics.instances(eval_metrics)
    if scorers:  # The inputs are a data set, which may be a list.
        inputs = [list(inputs) if isinstance(inputs, Iterator) else inputs]
    variants = _variants(os.fspath(model_filename), inputs, batch_sizes, pipeline_sizes, performance_levels)
    hooks = env_setup_fn, setup_fn, preprocess_fn, postprocess_fn, dataset_loader_fn
    jobs = []
    for variant, example in variants:
        most = (
            current_simulation().cores.visible_count // variant["pipeline_size"]
            if device_type == "neuron"
            else _MOST_WORKERS
        )
        tried = [1] if scorers or device_type == "cpu" else sorted({1, max(most, 1)})
        workers = counts("workers_per_model", workers_per_model, [1] if scorers else [1, 2], 1, _MOST_WORKERS)
        for models, threads in itertools.product(counts("n_models", n_models, tried, 1, most), workers):
            config = variant | {"n_models": models, "workers_per_model": threads, "device_type": device_type}
            config |= {"model_name": model_name or variant["model_name"], "cost_per_hour": cost_per_hour}
            jobs.append(
                Job(config, load_fn, example, duration, max_infers or 0, *hooks, scorers, eval_target_col)
            )
    results = [_run(job, in_processes, stats_interval) for job in jobs]
    return results if return_timers else reporting.get_reports(results)
