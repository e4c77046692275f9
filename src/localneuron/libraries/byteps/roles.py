"""Run the scheduler or a server until its job ends."""

import sys

from localneuron.errors import LocalNeuronError
from localneuron.libraries.byteps import logs
from localneuron.libraries.byteps.job import Job, invalid, required
from localneuron.libraries.byteps.logs import log
from localneuron.libraries.byteps.net import addresses, security
from localneuron.libraries.byteps.net.loop import Loop
from localneuron.libraries.byteps.net.membership import Link
from localneuron.libraries.byteps.scheduler import Scheduler
from localneuron.libraries.byteps.server import Server
from localneuron.settings import byteps

_INTERRUPTED = 130


def serve() -> int:
    """Run the role that `DMLC_ROLE` names, and return the exit status."""
    name = required(byteps.DMLC_ROLE)
    if name == "worker":
        raise invalid(byteps.DMLC_ROLE, "byteps.server plays the server or the scheduler")
    job = Job.from_environment()
    logs.configure(name)
    if not job.servers:
        log.warning("A lone worker needs no %s, unless %s=1", name, byteps.BYTEPS_FORCE_DISTRIBUTED.name)
        return 0
    loop = Loop()
    try:
        return _run_role(name, Scheduler(loop, job) if name == "scheduler" else Server(loop, job), loop)
    finally:
        loop.close()


def serve_or_exit() -> None:
    """Run the role, and exit if it fails. `import byteps.server` calls this."""
    try:
        status = serve()
    except LocalNeuronError as error:
        sys.exit(str(error))
    if status:
        sys.exit(status)


def report_failure(job: Job, cause: str) -> None:
    """End a job from outside it, if its scheduler can be reached within a second."""
    address, loop = addresses.scheduler_address(job), Loop()
    try:
        endpoint = addresses.endpoint(address, job.port)
        Link(loop, "the scheduler", endpoint, security.job_secret(address), {}).fail(cause)
    finally:
        loop.close()


def _run_role(name: str, role: Scheduler | Server, loop: Loop) -> int:
    try:
        role.start()
        while not role.has_ended:
            loop.turn()
    except LocalNeuronError as error:
        log.fatal("%s", error)
        role.fail(str(error))
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        role.fail(f"The {name} failed with {error!r}")
        raise
    finally:
        role.close()
    log.info("The job has ended")
    return 0
