"""Get a just-in-time graph's NEFF through the persistent cache."""

import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from localneuron import overlay, settings
from localneuron.compiler.cache import log, lookup, maintenance
from localneuron.compiler.cache.entry import DONE, FLAGS, VERSION_FOLDER, Entry, key_of
from localneuron.compiler.cache.lookup import Found, Wanted
from localneuron.compiler.cache.options import CacheOptions, separate
from localneuron.compiler.cache.request import Request
from localneuron.compiler.program import Program
from localneuron.device.artifact import Artifact
from localneuron.errors import HostError, Source
from localneuron.frontends import trial
from localneuron.frontends.common import default_options
from localneuron.host import executables
from localneuron.host.executables import ExecutableCache
from localneuron.observe import dumps
from localneuron.runtime_log import printable
from localneuron.simulations import current_simulation

_OTHER_CACHES_SEARCHED = 8


class Obtained(NamedTuple):
    artifact: Artifact
    positions: Mapping[Source, int]  # `Program.source_positions` of whoever compiled it.
    flags: Sequence[str]
    executables: ExecutableCache | None  # Where its host executables belong.


def obtain(program: Program, fingerprint: str, reason: str) -> Obtained:
    """`reason` says why the graph is new, if it resembles an earlier one."""
    options, flags = _present_flags()
    found = fetch(program, fingerprint, flags, options, reason)
    host_cache = None if options.no_cache else ExecutableCache.of(options.location)
    return Obtained(Artifact.of(found.neff), found.positions, flags, host_cache)


def extract(program: Program, fingerprint: str) -> None:
    """Leave the graph in the cache, for `neuron_parallel_compile` to compile."""
    options, flags = _present_flags()
    leave(program, fingerprint, flags, options)


def _present_flags() -> tuple[CacheOptions, list[str]]:
    options, words = separate(settings.CC_FLAGS.get())
    return options, [f"--target={default_options().target}", *words]


def fetch(
    program: Program,
    fingerprint: str,
    flags: Sequence[str],
    options: CacheOptions,
    reason: str = "",
    label: str | None = None,
) -> Found:
    wanted = _wanted(program, fingerprint, flags, options, reason, label)
    if options.no_cache:
        request = wanted.request()
        found = Found(request.compile(wanted.entry.neff_name), request.positions)
    else:
        _announce(wanted.entry.location)
        found = lookup.fetch(wanted)
        if options.limits:
            maintenance.evict(wanted.entry.location, *options.limits, keep=[wanted.entry])
    if options.dump:
        dumps.dump_compile(options.dump, wanted.entry.key, program, found.neff)
    return found


def leave(
    program: Program, fingerprint: str, flags: Sequence[str], options: CacheOptions, label: str | None = None
) -> None:
    overlay.note_zeros()
    if folder := settings.ANALYSIS_FOLDER.get():
        options = CacheOptions(cache_dir=folder, log_level=logging.ERROR)
    wanted = _wanted(program, fingerprint, flags, options, "", label)
    if options.no_cache:
        log.wrapper_log.warning("[localneuron] Under --no_cache, a trial run keeps none of its graphs.")
        return
    _announce(wanted.entry.location)
    lookup.leave(wanted)
    if not folder and (host_cache := ExecutableCache.of(wanted.entry.location)):
        host_cache.request_build(wanted.entry.key, trial.present_variant())
    trial.report(wanted.entry)


def _wanted(
    program: Program,
    fingerprint: str,
    flags: Sequence[str],
    options: CacheOptions,
    reason: str,
    label: str | None,
) -> Wanted:
    log.console.level = logging.ERROR if settings.EAGER_DEBUG_MODE.get() else options.log_level
    entry = Entry(options.location, key_of(fingerprint, flags, label))
    return Wanted(
        entry,
        fingerprint,
        partial(Request.of, program, fingerprint, flags),
        options.retry_failed_compilation,
        partial(_explain_absence, entry, flags, reason),
        lambda position: program.graph.nodes[position].source,
        current_simulation().events.emit,
    )


@cache
def _announce(location: str) -> None:
    log.cache_log.info("Compile cache path: %s", location)


def _explain_absence(entry: Entry, flags: Sequence[str], reason: str) -> str:
    # Folders only: a bucket that this run has not named is not to be contacted.
    others = (other for other in executables.recent_locations() if other.startswith("/"))
    for other in itertools.islice(others, _OTHER_CACHES_SEARCHED):
        with suppress(HostError):
            if other != entry.location and Entry(other, entry.key).has(DONE):
                return f"this run's cache is {entry.location}, and the graph was compiled into {other}"
    if reason:
        return reason
    same_graph = f"{VERSION_FOLDER}/{entry.key.rpartition('+')[0]}+"
    for sibling in maintenance.entries(entry.location, same_graph, may_lag=True):
        if sibling != entry and (stored := entry.store.read(sibling.name(FLAGS))):
            earlier = printable(stored[:1000].decode(errors="replace"))
            return f"it is cached with the flags {earlier}, and this run has {json.dumps(list(flags))}"
    return "the cache has no entry for it"
