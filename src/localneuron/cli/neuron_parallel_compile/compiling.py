"""Compile entries in the pool, show the progress, and sum up."""

import json
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from localneuron import settings
from localneuron.cli.neuron_parallel_compile import pool
from localneuron.cli.neuron_parallel_compile.log import log
from localneuron.cli.neuron_parallel_compile.pool import Outcome
from localneuron.cli.neuron_parallel_compile.worker import Job
from localneuron.compiler.cache import maintenance, options
from localneuron.compiler.cache.entry import DONE, GRAPH, HLO, VERSION_FOLDER, Entry
from localneuron.compiler.cache.log import cache_log
from localneuron.files import atomic_write
from localneuron.host.executables import ExecutableCache

_HIGHEST_STATUS = 125  # A shell gives the higher ones other meanings, and 256 would read as success.


def compile_all(entries: Sequence[Entry], args: Namespace) -> int:
    """The exit status: how many graphs failed. Entries that are done get only their host executables."""
    started, cache_options = time.time(), options.current()
    locations = {entry.location for entry in entries}
    files = {e: f for at in locations for e, f in maintenance.entries(at, f"{VERSION_FOLDER}/").items()}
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
    size = args.num_parallel or pool.default_size()
    with closing(pool.run(jobs, size, settings.MAX_RETRIES.get())) as finished:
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
    return min(_sum_up(outcomes, started), _HIGHEST_STATUS) if outcomes else 0


def _share(entries: Sequence[Entry], sizes: Mapping[Entry, int], args: Namespace) -> list[Entry]:
    """This machine's own come first, and the largest first, so that the workers end together."""
    ordered = sorted(entries, key=lambda entry: (-sizes.get(entry, 0), entry.key))
    # By name, on which the machines agree even when they see different entries still to do.
    own = [e for e in ordered if sum(e.key.encode()) % args.world_size == args.node_id]
    return own if args.static_schedule else list(dict.fromkeys([*own, *reversed(ordered)]))


def _jobs(entries: Sequence[Entry], retries_failure: bool) -> list[Job]:
    host_caches = {
        location: ExecutableCache.of(location) for location in {entry.location for entry in entries}
    }
    wishes = {
        location: host_cache.build_requests() if host_cache else {}
        for location, host_cache in host_caches.items()
    }
    return [
        Job(entry, variant, retries_failure)
        for entry in entries
        for variant in wishes[entry.location].get(entry.key, [""])
    ]


def _succeeded(outcomes: Sequence[Outcome]) -> bool:
    return all(outcome.succeeded for outcome in outcomes)


def _show_progress(total: int, ended: Counter[bool], workers: int) -> None:
    unfinished = total - ended.total()
    locked = min(unfinished, workers)
    text = "Current remaining items are %d, locked are %d, failed are %d, done are %d, total is %d"
    cache_log.info(text, unfinished - locked, locked, ended[False], ended[True], total)


def _sum_up(outcomes: Mapping[Entry, Sequence[Outcome]], started: float) -> int:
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
        with atomic_write(time.strftime("neuron_parallel_compile_results_%Y-%m-%d-%H-%M-%S.json")) as file:
            file.write(f"{text}\n".encode())
    return counts[False]
