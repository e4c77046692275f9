"""Get a just-in-time graph's NEFF through the persistent cache."""

import itertools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from localneuron import events, overlay, settings
from localneuron.compiler.cache import log, lookup, maintenance
from localneuron.compiler.cache.entry import DONE, FLAGS, Entry, Request, key_of, release_folder
from localneuron.compiler.cache.lookup import Query, Result
from localneuron.compiler.cache.options import CacheOptions, separate
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.errors import HostError, Source
from localneuron.frontends import trial
from localneuron.frontends.common import default_options
from localneuron.graph.ir import Graph
from localneuron.host import executables
from localneuron.host.executables import ExecutableCache
from localneuron.observe import dumps
from localneuron.runtime_log import printable
from localneuron.simulations import current_events

_OTHER_CACHES_SEARCHED = 8


class CachedNeff(NamedTuple):
    """A loaded NEFF that came through the compile cache."""

    artifact: Artifact
    positions: Mapping[Source, int]  # `Program.source_positions` of whoever compiled it.
    flags: Sequence[str]
    executables: ExecutableCache | None  # Where its host executables belong.

    def current_source(self, graph: Callable[[], Graph], compiled: Source | None) -> Source | None:
        """Map a line in the NEFF to this run's line in `graph`. Another script may have compiled the NEFF."""
        return (
            graph().nodes[self.positions[compiled]].source
            if compiled and compiled in self.positions
            else None
        )


def neff_for(
    name: str, program: Program, fingerprint: str, reason: str, roles: Mapping[int, str] | None = None
) -> CachedNeff | None:
    """Fetch or compile a graph's NEFF. A trial run only stores the graph, and gets None.

    `reason` says how the graph differs from an earlier one, if it resembles one.
    """
    options, words = separate(settings.CC_FLAGS.get())
    flags = [f"--target={default_options().target}", *words]
    if settings.EXTRACT_GRAPHS_ONLY.get():
        store_uncompiled(program, fingerprint, flags, options)
        return None
    found = fetch(program, fingerprint, flags, options, reason)
    host_cache = None if options.no_cache else ExecutableCache.of(options.location)
    artifact = Artifact.of(found.neff)
    current_events().record(events.Built(name, artifact, program, found.positions, roles=roles))
    return CachedNeff(artifact, found.positions, flags, host_cache)


def fetch(
    program: Program,
    fingerprint: str,
    flags: Sequence[str],
    options: CacheOptions,
    reason: str = "",
    label: str | None = None,
) -> Result:
    """Return the graph's NEFF from the cache, after compiling it if need be."""
    query = _query(program, fingerprint, flags, options, reason, label)
    if options.no_cache:
        request = query.request()
        found = Result(request.compile(query.entry.neff_name), request.positions)
    else:
        _log_location(query.entry.location)
        found = lookup.fetch(query)
        if options.limits:
            maintenance.evict(query.entry.location, *options.limits, keep=[query.entry])
    if options.dump:
        dumps.dump_compile(options.dump, query.entry.key, program, found.neff)
    return found


def store_uncompiled(
    program: Program, fingerprint: str, flags: Sequence[str], options: CacheOptions, label: str | None = None
) -> None:
    """Store the graph for `neuron_parallel_compile` to compile later. A trial run does this."""
    overlay.note_zeros()
    if folder := settings.ANALYSIS_FOLDER.get():
        options = CacheOptions(cache_dir=folder, log_level=logging.ERROR)
    query = _query(program, fingerprint, flags, options, "", label)
    if options.no_cache:
        log.wrapper_log.warning("[localneuron] Under --no_cache, a trial run keeps none of its graphs.")
        return
    _log_location(query.entry.location)
    lookup.store_uncompiled(query)
    if not folder and (host_cache := ExecutableCache.of(query.entry.location)):
        host_cache.request_build(query.entry.key, trial.current_variant())
    trial.report(query.entry)


def _query(
    program: Program,
    fingerprint: str,
    flags: Sequence[str],
    options: CacheOptions,
    reason: str,
    label: str | None,
) -> Query:
    log.console.level = logging.ERROR if settings.EAGER_DEBUG_MODE.get() else options.log_level
    entry = Entry(options.location, key_of(fingerprint, flags, label))
    return Query(
        entry,
        fingerprint,
        partial(Request.of, program, fingerprint, flags),
        options.retry_failed_compilation,
        partial(_explain_absence, entry, flags, reason),
        lambda position: program.graph.nodes[position].source,
        current_events().emit,
    )


@cache
def _log_location(location: str) -> None:
    log.cache_log.info("Compile cache path: %s", location)


def _explain_absence(entry: Entry, flags: Sequence[str], reason: str) -> str:
    """Find the likeliest reason for a cache miss, for the log."""
    # Folders only: a bucket that this run has not named is not to be contacted.
    others = (other for other in executables.recent_locations() if other.startswith("/"))
    for other in itertools.islice(others, _OTHER_CACHES_SEARCHED):
        with suppress(HostError):
            if other != entry.location and Entry(other, entry.key).has(DONE):
                return f"this run's cache is {entry.location}, and the graph was compiled into {other}"
    if reason:
        return reason
    same_graph = f"{release_folder()}/{entry.key.rpartition('+')[0]}+"
    for sibling in maintenance.entries(entry.location, same_graph, may_lag=True):
        if sibling != entry and (stored := entry.store.read(sibling.name(FLAGS))):
            earlier = printable(stored[:1000].decode(errors="replace"))
            return f"it is cached with the flags {earlier}, and this run has {json.dumps(list(flags))}"
    return "the cache has no entry for it"
