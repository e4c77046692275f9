"""Look a graph up in the cache, and compile it on a miss. A lock lets only one process compile it."""

import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from localneuron import differences, events
from localneuron.compiler.cache.entry import (
    DONE,
    HLO,
    LOCK,
    LOG,
    MANIFEST,
    NEFF,
    Entry,
    Failure,
    Manifest,
    Request,
    UnusableEntryError,
    compiler_build,
)
from localneuron.compiler.cache.log import cache_log, is_verbose, wrapper_log
from localneuron.compiler.errors import BAD_GRAPH, CompileError
from localneuron.errors import Source

# No compile of ours takes this long, so a lock's holder must be stopped or stuck.
PATIENCE_SECONDS = 600.0
_REMINDER_SECONDS = 60.0

differences.Harmless(
    "Only the compiler's refusal is cached. The device also caches a Ctrl-C or a host fault, until a run has "
    "`--retry_failed_compilation`.",
    "inferred",
)
_STALE_LOCK = differences.DeviceFault(
    "A lock in the compile cache ends with its holder, or after ten minutes. On the device, a killed compile "
    "leaves its lock, and later runs wait for ever.",
    "manual",
    fix="On the device, run `neuron_parallel_compile --command clear-locks` after a compile is killed.",
)


@dataclass(frozen=True)
class Query:
    """A graph to look up, with the callbacks that a miss or a cached failure needs."""

    entry: Entry
    fingerprint: str
    request: Callable[[], Request]  # Called only on a miss.
    retry_failure: bool = False
    explain_absence: Callable[[], str] = lambda: "the cache has no entry for it"
    source_at: Callable[[int], Source | None] | None = None  # The caller's own line for an operator.
    on_lookup: Callable[[events.CacheLookup], None] = lambda _: None


class Result(NamedTuple):
    neff: bytes
    positions: Mapping[Source, int]


class _Miss(NamedTuple):
    reason: str = ""  # Empty if there is no entry at all.
    is_to_do: bool = False


class CachedFailureError(CompileError):
    """The compiler refused this graph in an earlier run."""


def fetch(query: Query) -> Result:
    """Return the graph's NEFF, after compiling and storing it if the cache lacks it."""
    entry = query.entry
    while isinstance(found := _read_entry(query), _Miss):
        with _lock_or_wait(entry) as has_lock:
            if has_lock and isinstance(miss := _read_entry(query), _Miss):
                return _compile(query, miss)
    entry.store.touch(entry.name(DONE))
    wrapper_log.info(
        "Using a cached neff at %s. Exiting with a successfully compiled graph.", entry.path(NEFF)
    )
    query.on_lookup(events.CacheLookup(entry.key, True, ""))
    return found


def store_uncompiled(query: Query) -> None:
    """Store the graph uncompiled, unless the cache has it. A cached failure is logged, not raised."""
    entry = query.entry
    try:
        while isinstance(miss := _read_entry(query), _Miss) and not miss.is_to_do:
            with _lock_or_wait(entry) as has_lock:
                if has_lock and _read_entry(query) == miss:
                    entry.write_request(query.request())
                    break
    except CachedFailureError:
        return
    if isinstance(miss, Result):
        entry.store.touch(entry.name(DONE))
        wrapper_log.info("Using a cached neff at %s. No compilation was done.", entry.path(NEFF))
    else:
        wrapper_log.info(
            "Extracting graphs (%s) for ahead-of-time parallel compilation. No compilation was done.",
            entry.path(HLO),
        )


def _read_entry(query: Query) -> Result | _Miss:
    entry = query.entry
    is_done = entry.has(DONE)
    if not is_done and not entry.has(MANIFEST):
        return _Miss()
    try:
        manifest = entry.manifest()
        if manifest.request.fingerprint != query.fingerprint:
            return _Miss("its entry holds another graph")
        has_failed = not is_done and manifest.failure and entry.has(LOG)
        if not is_done and not has_failed:
            return _Miss("it was only collected, or its compile was cut short", is_to_do=True)
        if manifest.build != compiler_build():
            return _Miss(f"localneuron {manifest.build} compiled it, and this is {compiler_build()}")
        if has_failed and manifest.failure:
            if query.retry_failure:
                return _Miss("it failed before, and is to be tried again")
            raise _cached_failure(query, manifest, manifest.failure)
        return Result(entry.neff(), manifest.request.positions)
    except UnusableEntryError as error:
        return _Miss(str(error))


def _cached_failure(query: Query, manifest: Manifest, failure: Failure) -> CachedFailureError:
    text = (
        f"Got a cached failed neff at {query.entry.path(NEFF)}. "
        "Will skip compilation, please set --retry_failed_compilation for recompilation."
    )
    wrapper_log.error("%s", text)
    source, positions = failure.source, manifest.request.positions
    if query.source_at and source and source in positions:
        source = query.source_at(positions[source])
    return CachedFailureError(
        failure.status, f"{text}\n{failure.diagnostic}", cause=failure.cause, fix=failure.fix, source=source
    )


@contextmanager
def _lock_or_wait(entry: Entry) -> Iterator[bool]:
    """Yield True with the entry's lock held, or False after waiting for another process to release it."""
    lock = entry.store.try_lock(entry.name(LOCK))
    if lock is None:
        _wait(entry)
        yield False
        return
    try:
        if lock.was_abandoned:
            cache_log.warning("The process that was compiling %s has died; taking over.", entry.path(HLO))
            cause = f"a process was killed while it held {entry.path(LOCK)}"
            _STALE_LOCK.report("On the device, this run would wait for a lock for ever", cause=cause)
        yield True
    finally:
        lock.release()


def _wait(entry: Entry) -> None:
    store, started, reminders = entry.store, time.monotonic(), 0
    time.sleep(store.poll_seconds)
    while store.is_locked(entry.name(LOCK)):
        waited = time.monotonic() - started
        if waited > PATIENCE_SECONDS:
            cache_log.warning("The process that is compiling %s seems stuck; taking over.", entry.path(HLO))
            store.remove(entry.name(LOCK))
            return
        if waited >= reminders * _REMINDER_SECONDS:
            reminders += 1
            text = "Another process must be compiling %s, been waiting for: %.1f minutes"
            cache_log.info(text, entry.path(HLO), waited / 60)
        time.sleep(store.poll_seconds)


def _compile(query: Query, miss: _Miss) -> Result:
    entry, request = query.entry, query.request()
    reason = miss.reason or (query.explain_absence() if is_verbose() else "")
    cache_log.info("[localneuron] Compiling %s, because %s.", entry.key, reason)
    query.on_lookup(events.CacheLookup(entry.key, False, reason))
    entry.write_request(request)
    command = ["neuronx-cc", "compile", "--framework=XLA", entry.path(HLO), "--output", entry.path(NEFF)]
    command_line = shlex.join([*command, *request.flags, "--verbose=35"])
    wrapper_log.info("Call compiler with cmd: %s", command_line)
    try:
        neff = request.compile(entry.neff_name)
    except CompileError as error:
        # Only a refusal of the graph is cached. Any other failure may not happen again.
        if error.exit_status == BAD_GRAPH:
            wrapper_log.error("Failed compilation with %s: %s", command_line, error.diagnostic)
            entry.write_failure(request, error)
        raise
    entry.write_neff(neff)
    wrapper_log.info("Compilation Successfully Completed for model.%s.hlo_module.pb", entry.key)
    return Result(neff, request.positions)
