"""Tensors' names, keys and servers, and the checks that the ranks agree on them."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from localneuron import differences
from localneuron.libraries.byteps.compressors import Compressor
from localneuron.libraries.byteps.job import Job, JobError, invalid
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.settings import byteps

differences.Matched(
    "Keys, partitions, the four hashes, mixed mode's share and the timeline's layout are those of BytePS "
    "0.2.5.",
    "real library",
)

MOST_PARTS = 65536
_WORD = 2**64


def key_of(tensor: int, part: int) -> int:
    return tensor * MOST_PARTS + part


def _over_digits(start: int, factor: int) -> Callable[[int], int]:
    def hashed(key: int) -> int:
        value = start
        for digit in str(key).encode():
            value = (value * factor + digit) % _WORD
        return value

    return hashed


def _built_in(key: int) -> int:
    """Hash as libstdc++'s `std::hash` does: 64-bit MurmurHash2 of the key's digits."""
    factor, digits = 0xC6A4A7935BD1E995, str(key).encode()
    value = 0xC70F6907 ^ (len(digits) * factor % _WORD)
    for start in range(0, len(digits), 8):
        word = int.from_bytes(digits[start : start + 8], "little")
        if start + 8 <= len(digits):
            word = word * factor % _WORD
            word = (word ^ word >> 47) * factor % _WORD
        value = (value ^ word) * factor % _WORD
    value = (value ^ value >> 47) * factor % _WORD
    return value ^ value >> 47


HASHES: dict[str, Callable[[int], int]] = {
    "djb2": _over_digits(5381, 33),
    "sdbm": _over_digits(0, 65599),
    "naive": lambda key: sum(divmod(key, MOST_PARTS)) * 9973,
    "built_in": _built_in,
}


@dataclass(frozen=True)
class Placement:
    workers: int
    servers: int
    hash: str = "djb2"
    coefficient: int = 1
    buckets: int | None = None  # Given in mixed mode.

    @classmethod
    def from_environment(cls, job: Job) -> "Placement":
        buckets = None
        if job.servers and byteps.BYTEPS_MIXED_MODE.get():
            buckets = byteps.BYTEPS_MIXED_BOUND.get()
            if not job.workers < job.servers <= 2 * job.workers:
                raise invalid(
                    byteps.BYTEPS_MIXED_MODE,
                    f"{job.workers} workers need {job.workers + 1} to {2 * job.workers} servers for it, "
                    f"and {byteps.DMLC_NUM_SERVER.name} is {job.servers}",
                )
            if buckets < job.servers:
                raise invalid(byteps.BYTEPS_MIXED_BOUND, f"it is less than the {job.servers} servers")
        name = byteps.BYTEPS_HASH.get()
        coefficient = byteps.BYTEPS_HASH_COEFFICIENT.get() if name == "built_in" else 1
        return cls(job.workers, job.servers, name, coefficient, buckets)

    def server_of(self, key: int) -> int:
        value = HASHES[self.hash](key) * self.coefficient % _WORD
        if self.buckets is None:
            return value % self.servers
        # The servers with a host of their own come first, and take the share that evens out the traffic.
        workers, alone = self.workers, self.servers - self.workers
        share = 1 if alone == workers else 2 * alone * (workers - 1) / (workers * self.servers - 2 * alone)
        bucket = value % self.buckets
        return bucket % alone if bucket < share * self.buckets else alone + bucket % workers


_WARNING_SECONDS = 60.0


class TensorRegistry:
    """Numbers tensors in order of first use, and checks that each keeps its size and type."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._numbers: dict[str, int] = {}
        self._forms: dict[str, tuple[str, str]] = {}

    def reserve(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = len(self.names)
            self.names.append(name)
        return self._numbers[name]

    def check(self, name: str, form: str, rank: str) -> None:
        first_form, first_rank = self._forms.setdefault(name, (form, rank))
        if form != first_form:
            raise JobError(
                f"Tensor {name!r} differs between ranks: {first_rank} has {first_form}, but {rank} has {form}"
            )


class StallDetector:
    def __init__(self) -> None:
        self._limit = byteps.PS_STALL_TIMEOUT.get()
        self._interval = min(_WARNING_SECONDS, self._limit / 2) if self._limit else _WARNING_SECONDS
        self._reported = 0.0

    def overdue(self, since: float) -> float | None:
        """Return how long a tensor has waited, if a warning is due."""
        now = time.monotonic()
        if now - max(since, self._reported) < self._interval:
            return None
        self._reported = now
        return now - since

    def warning(self, name: str, absent: str, seconds: float) -> str:
        """Return the warning's text, or raise if the wait is past the limit."""
        text = f"Tensor {name!r} has waited {seconds:.0f} s for {absent}"
        if self._limit and seconds >= self._limit:
            raise JobError(
                f"{text}. Every rank must send the same names; {byteps.PS_STALL_TIMEOUT.name} sets the limit"
            )
        return text


def abandoned(name: str, by: str) -> JobError:
    return JobError(f"Tensor {name!r} can never be completed: {by} finished without sending it")


def find_mismatch(senders: Iterable[tuple[str, Kind, Compressor | None]], needs_source: bool) -> str | None:
    """Describe why these pushes cannot form one round, or return None if they can."""
    actions: dict[str, str] = {}
    sources = []
    for sender, kind, compressor in senders:
        action = {Kind.SUM: "adds it", Kind.SEED: "seeds it", Kind.ADD: "updates it"}.get(
            kind, "broadcasts it"
        )
        actions.setdefault(f"{action} with {compressor.text}" if compressor else action, sender)
        sources += [sender] if kind is Kind.OFFER else []
    if len(actions) > 1:
        return ", but ".join(f"{sender} {action}" for action, sender in actions.items())
    if "broadcasts it" in actions and (len(sources) > 1 or (needs_source and not sources)):
        return f"root_rank must name one rank, but it names {' and '.join(sources) or 'none'}"
    return None


def disputed(name: str, how: str) -> JobError:
    return JobError(f"Ranks disagree on what to do with tensor {name!r}: {how}")
