"""Keys, and the server that each belongs to."""

from collections.abc import Callable
from dataclasses import dataclass

from localneuron import differences
from localneuron.libraries.byteps.job import Job, invalid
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
    """What GNU's C++ library gives for the key's digits: 64-bit MurmurHash2 with that library's seed."""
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
