"""One job, in a process of its own: a graph's NEFF, and then the host's executable for it."""

import os
import signal
import warnings
from multiprocessing.connection import Connection
from typing import NamedTuple

from localneuron.compiler.cache import lookup
from localneuron.compiler.cache.entry import HLO, Entry, UnusableEntryError
from localneuron.compiler.cache.log import wrapper_log
from localneuron.device.artifact import Artifact
from localneuron.device.model import Weights
from localneuron.errors import LocalNeuronError
from localneuron.frontends import trial
from localneuron.host import xla
from localneuron.host.executables import ExecutableCache
from localneuron.simulations import current_simulation


class Job(NamedTuple):
    entry: Entry
    variant: str  # The trial run's settings for the host. Empty if they are not known.
    retries_failure: bool


def main(job: Job, threads: int, parent: Connection) -> None:
    """Sends the text of an error, or an empty one."""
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
    wanted = lookup.Wanted(entry, request.fingerprint, lambda: request, job.retries_failure)
    neff = lookup.fetch(wanted).neff
    if host_cache := ExecutableCache.of(entry.location):
        xla.start_for_building(threads)
        with xla.using_cache(host_cache):
            Weights(current_simulation().executor, Artifact.of(neff), {}, in_place=True)
        host_cache.drop_request(entry.key, job.variant)
