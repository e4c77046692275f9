"""Compile cache entries in parallel, show the progress, and print a summary.

Each job has a process of its own, so one that is killed takes no other with it.
"""

import importlib
import json
import multiprocessing
import os
import signal
import time
import warnings
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from localneuron import settings, system
from localneuron.compiler.cache import lookup, maintenance, options
from localneuron.compiler.cache.entry import DONE, GRAPH, HLO, Entry, UnusableEntryError, release_folder
from localneuron.compiler.cache.log import cache_log, tagged, wrapper_log
from localneuron.device.artifact import Artifact
from localneuron.device.model import Weights
from localneuron.errors import LocalNeuronError
from localneuron.files import write_text
from localneuron.frontends import trial
from localneuron.host import xla
from localneuron.host.executables import ExecutableCache
from localneuron.simulations import current_simulation
from localneuron.targets.chips import GiB

log = tagged("NEURON_PARALLEL_COMPILE")
_BYTES_PER_WORKER = 2 * GiB
_HIGHEST_STATUS = 125  # A shell gives the higher ones other meanings, and 256 would read as success.


class Job(NamedTuple):
    entry: Entry
    variant: str  # The trial run's settings for the host. Empty if they are not known.
    retries_failure: bool


def _worker_main(job: Job, threads: int, parent: Connection) -> None:
    """Run one job in a worker process, and send the parent an error's text or an empty string."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    warnings.showwarning = lambda message, *_: wrapper_log.warning("%s", message)
    os.environ.update(trial.environment_of(job.variant))
    try:
        _work(job, threads)
        parent.send("")
    except LocalNeuronError as error:
        parent.send(str(error))
    except UnusableEntryError as error:
        parent.send(f"[localneuron] Collect the graph {job.entry.path(HLO)} again, because {error}.")


def _work(job: Job, threads: int) -> None:
    entry, request = job.entry, job.entry.manifest().request
    wanted = lookup.Query(entry, request.fingerprint, lambda: request, job.retries_failure)
    neff = lookup.fetch(wanted).neff
    if host_cache := ExecutableCache.of(entry.location):
        xla.start_for_building(threads)
        with xla.using_cache(host_cache):
            artifact, executor = Artifact.of(neff), current_simulation().executor
            Weights(executor, artifact, {}, in_place=True)
            if artifact.compiled.program.aliases and settings.INTERPRETED_STEPS.get():
                from localneuron.frontends.torch.aten_library import ATEN  # Only training needs PyTorch.

                Weights(executor, artifact, {}, in_place=True, library=ATEN)
        host_cache.drop_request(entry.key, job.variant)


class Outcome(NamedTuple):
    job: Job
    succeeded: bool
    retries: int
    seconds: float


class _Attempt(NamedTuple):
    job: Job
    retries: int
    process: BaseProcess
    started: float


def _default_pool_size() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(system.cpus()), memory // _BYTES_PER_WORKER))


def _run_pool(jobs: Sequence[Job], size: int, most_retries: int) -> Generator[Outcome, None, None]:
    """Run the jobs, and yield each one's final outcome. Fewer than `size` jobs share `size` threads."""
    # This process never starts XLA, so it can fork, and workers need import nothing.
    context = multiprocessing.get_context("fork")
    if jobs:
        importlib.import_module("jax")  # jaxlib does, when it starts.
    threads = max(1, size // max(1, len(jobs)))
    waiting = deque((job, 0) for job in jobs)
    running: dict[Any, _Attempt] = {}
    try:
        while waiting or running:
            while waiting and len(running) < size:
                job, retries = waiting.popleft()
                answer, sender = context.Pipe(duplex=False)
                process = context.Process(target=_worker_main, args=(job, threads, sender))
                process.start()
                running[answer] = _Attempt(job, retries, process, time.monotonic())
                sender.close()
            for ready in wait(list(running)):
                job, retries, ended, started = running[ready]
                error = _error_of(ready, ended)
                del running[ready]
                if error:
                    log.error("%s", error)
                if error and retries < most_retries:
                    waiting.append((job._replace(retries_failure=True), retries + 1))
                else:
                    yield Outcome(job, not error, retries, time.monotonic() - started)
    finally:
        for attempt in running.values():
            attempt.process.terminate()
            attempt.process.join()


def _error_of(answer: Any, process: BaseProcess) -> str:
    try:
        with answer:
            error = answer.recv()
    except EOFError:
        error = None
    process.join()
    if error is not None:
        return error
    return (
        f"parallel compilation with neuronx-cc exited with error.Received error code: {process.exitcode}\n"
        "[localneuron] A worker died, which says nothing about the device. If the host ran out of memory, "
        "lower --num_parallel."
    )


def compile_all(entries: Sequence[Entry], args: Namespace) -> int:
    """Compile the entries, and return how many failed. Finished ones get only their host executables."""
    started, cache_options = time.time(), options.current()
    locations = {entry.location for entry in entries}
    files = {e: f for at in locations for e, f in maintenance.entries(at, f"{release_folder()}/").items()}
    sizes = {entry: found[GRAPH].nbytes for entry, found in files.items() if GRAPH in found}
    entries = _share(entries, sizes, args)
    outcomes: dict[Entry, list[Outcome]] = {e: [] for e in entries if DONE not in files.get(e, ())}
    ended = Counter[bool]()  # The entries that have an outcome, by success.
    if outcomes:
        log.info("master grab hlos to compile: %s", [entry.path(HLO) for entry in outcomes])
        _show_progress(len(outcomes), ended, 0)
    else:
        log.info("No todo hlos found in cache, so there is nothing to compile.")
    jobs = _jobs(entries, cache_options.retry_failed_compilation)
    size = args.num_parallel or _default_pool_size()
    with closing(_run_pool(jobs, size, settings.MAX_RETRIES.get())) as finished:
        for outcome in finished:
            if outcome.job.entry in outcomes or not outcome.succeeded:
                own = outcomes.setdefault(outcome.job.entry, [])
                ended[_succeeded(own)] -= bool(own)
                own.append(outcome)
                ended[_succeeded(own)] += 1
                _show_progress(len(outcomes), ended, size)
    if cache_options.limits:
        for location in locations:
            maintenance.evict(location, *cache_options.limits, keep=entries)
    return min(_print_summary(outcomes, started), _HIGHEST_STATUS) if outcomes else 0


def _share(entries: Sequence[Entry], sizes: Mapping[Entry, int], args: Namespace) -> list[Entry]:
    """Order the work: this machine's share first, and the largest first so that the workers end together."""
    ordered = sorted(entries, key=lambda entry: (-sizes.get(entry, 0), entry.key))
    # By name, on which the machines agree even when they see different entries still to do.
    own = [e for e in ordered if sum(e.key.encode()) % args.world_size == args.node_id]
    return own if args.static_schedule else list(dict.fromkeys([*own, *reversed(ordered)]))


def _jobs(entries: Sequence[Entry], retries_failure: bool) -> list[Job]:
    host_caches = {
        location: ExecutableCache.of(location) for location in {entry.location for entry in entries}
    }
    requested = {
        location: host_cache.build_requests() if host_cache else {}
        for location, host_cache in host_caches.items()
    }
    return [
        Job(entry, variant, retries_failure)
        for entry in entries
        for variant in requested[entry.location].get(entry.key, [""])
    ]


def _succeeded(outcomes: Sequence[Outcome]) -> bool:
    return all(outcome.succeeded for outcome in outcomes)


def _show_progress(total: int, ended: Counter[bool], workers: int) -> None:
    unfinished = total - ended.total()
    locked = min(unfinished, workers)
    text = "Current remaining items are %d, locked are %d, failed are %d, done are %d, total is %d"
    cache_log.info(text, unfinished - locked, locked, ended[False], ended[True], total)


def _print_summary(outcomes: Mapping[Entry, Sequence[Outcome]], started: float) -> int:
    with_times, counts = settings.DUMP_RESULTS.get(), Counter(map(_succeeded, outcomes.values()))
    report = {
        entry.path(HLO): {
            "status": _succeeded(each),
            "retry": max(outcome.retries for outcome in each),
            **({"compile_time": sum(outcome.seconds for outcome in each)} if with_times else {}),
        }
        for entry, each in outcomes.items()
    }
    summary: dict[str, Any] = {"compilation_summary": counts, "compilation_report": report}
    if with_times:
        summary |= {"start_time": started, "compilation_time": time.time() - started}
    text = json.dumps(summary, indent=4)
    log.info("%s", text)
    log.info("Total graphs: %d", len(outcomes))
    log.info("Total successful compilations: %d", counts[True])
    log.info("Total failed compilations: %d", counts[False])
    if with_times:
        write_text(time.strftime("neuron_parallel_compile_results_%Y-%m-%d-%H-%M-%S.json"), f"{text}\n")
    return counts[False]
