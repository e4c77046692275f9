"""A job's settings, read from the environment, and the error with which a job fails."""

from dataclasses import dataclass
from typing import TypeVar

from localneuron import settings
from localneuron.errors import LocalNeuronError, SettingError
from localneuron.settings import Setting, byteps

T = TypeVar("T")

MOST_LOCAL_RANKS = 1024
_PAGE_BYTES = 4096  # Fixed, so that hosts of any kind cut a tensor alike.


class JobError(LocalNeuronError, RuntimeError):
    """The job cannot go on. Every role ends with the same text, which names the cause."""


def required(setting: Setting[T | None]) -> T:
    value = setting.get()
    if value is None:
        raise SettingError(
            f"The env {setting.name} is missing",
            cause="BytePS learns about the job from the environment",
            fix=f"Set {setting.name} ({setting.legal}), or start the job with `localneuron ps -- COMMAND`.",
        )
    return value


def invalid(setting: Setting, cause: str) -> SettingError:
    return SettingError(f"Invalid value for {setting.name}: {setting.get()!r}", cause=cause)


def index_below(setting: Setting[int | None], count: int, counted_by: Setting) -> int:
    index = required(setting)
    if index >= count:
        raise invalid(setting, f"it counts from 0, and {counted_by.name} is {count}")
    return index


@dataclass(frozen=True)
class Job:
    workers: int
    servers: int  # 0 for a lone worker, which has no scheduler either.
    host: str
    port: int
    is_async: bool

    @classmethod
    def from_environment(cls) -> "Job":
        for setting in settings.ALL:  # A mistyped variable fails now, and not in the middle of the job.
            if setting.name.startswith(("DMLC_", "BYTEPS_", "PS_", "LOCALNEURON_PS_")):
                setting.get()
        workers, is_async = required(byteps.DMLC_NUM_WORKER), byteps.BYTEPS_ASYNC.get()
        if workers == 1 and not byteps.BYTEPS_FORCE_DISTRIBUTED.get():
            return cls(1, 0, byteps.DMLC_ROOT_URI.get() or "", byteps.DMLC_ROOT_PORT.get() or 0, is_async)
        required(byteps.DMLC_ROLE)
        if not (servers := byteps.DMLC_NUM_SERVER.get()):
            raise invalid(byteps.DMLC_NUM_SERVER, "a distributed job needs a server")
        return cls(
            workers, servers, required(byteps.DMLC_ROOT_URI), required(byteps.DMLC_ROOT_PORT), is_async
        )

    def terms(self, *others: Setting) -> dict[str, str]:
        """Return the settings that a role states as it joins. Roles that state one must agree on it."""
        counts = {byteps.DMLC_NUM_WORKER.name: self.workers, byteps.DMLC_NUM_SERVER.name: self.servers}
        values = counts | {setting.name: setting.get() for setting in others}
        return {name: str(int(value) if isinstance(value, bool) else value) for name, value in values.items()}


@dataclass(frozen=True)
class RankInfo:
    """The position of one of a worker's processes in the job."""

    job: Job
    worker: int
    local_rank: int
    local_size: int
    rank: int
    partition_bytes: int

    @classmethod
    def from_environment(cls, worker: int | None = None) -> "RankInfo":
        if byteps.DMLC_ROLE.get() not in (None, "worker"):
            raise invalid(byteps.DMLC_ROLE, "only a worker trains; the others run `import byteps.server`")
        job = Job.from_environment()
        if worker is None:
            worker = index_below(settings.DMLC_WORKER_ID, job.workers, byteps.DMLC_NUM_WORKER)
        local_size = required(settings.BYTEPS_LOCAL_SIZE)
        if local_size > MOST_LOCAL_RANKS:
            raise invalid(settings.BYTEPS_LOCAL_SIZE, f"a worker has at most {MOST_LOCAL_RANKS} ranks")
        local_rank = index_below(settings.BYTEPS_LOCAL_RANK, local_size, settings.BYTEPS_LOCAL_SIZE)
        rank = byteps.BYTEPS_GLOBAL_RANK.get()
        rank = worker * local_size + local_rank if rank is None else rank
        unit = local_size * _PAGE_BYTES
        partition_bytes = -(-byteps.BYTEPS_PARTITION_BYTES.get() // unit) * unit
        return cls(job, worker, local_rank, local_size, rank, partition_bytes)

    @property
    def size(self) -> int:
        return self.job.workers * self.local_size

    @property
    def is_root(self) -> bool:
        return self.local_rank == self.local_size - 1

    @property
    def local_role(self) -> str:
        return f"worker {self.worker}'s local rank"

    def describe(self, local_rank: int) -> str:
        local = f", local rank {local_rank}" if self.local_size > 1 else ""
        return f"rank {self.worker * self.local_size + local_rank} (worker {self.worker}{local})"

    def terms(self) -> dict[str, str]:
        return self.job.terms(
            settings.BYTEPS_LOCAL_SIZE,
            byteps.BYTEPS_ASYNC,
            byteps.BYTEPS_HASH,
            byteps.BYTEPS_HASH_COEFFICIENT,
            byteps.BYTEPS_MIXED_MODE,
            byteps.BYTEPS_MIXED_BOUND,
            byteps.BYTEPS_MIN_COMPRESS_BYTES,
        ) | {byteps.BYTEPS_PARTITION_BYTES.name: str(self.partition_bytes)}
