"""The collectives in which each rank sends its own number of elements: `alltoallv` and `all_gatherv`."""

import json
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from localneuron import differences, stored
from localneuron.device.collectives.threads import ThreadExchange, run_ranks
from localneuron.errors import InputError
from localneuron.files import read_text
from localneuron.graph.types import NUMPY_TYPES

differences.Matched(
    "`nccom-test` times a variable-size collective as the fixed-size one in which every rank moves as much "
    "as the busiest. Without metadata, the ranks' shares are equal."
)

OPTION = "--variable-size-op-metadata"


class Parts(NamedTuple):
    """The runs of a buffer that go to each rank, or come from each."""

    counts: list[int]
    starts: list[int]

    @property
    def end(self) -> int:
        return max(map(sum, zip(self.counts, self.starts, strict=True)))

    def overlaps(self) -> bool:
        filled = sorted((part.start, part.stop) for part in self.slices() if part.stop > part.start)
        return any(stop > start for (_, stop), (start, _) in pairwise(filled))

    def slices(self) -> list[slice]:
        return [slice(start, start + count) for count, start in zip(self.counts, self.starts, strict=True)]


def _parts(entry: dict[str, Any], side: str, length: int) -> Parts | None:
    counts, starts = (
        [stored.count(x) for x in entry.get(f"{side}_{key}") or []] for key in ("counts", "displs")
    )
    if side == "recv" and not counts and not starts:
        return None
    if not len(counts) == len(starts) == length:
        raise ValueError(f"{side}_counts and {side}_displs must each have {length} numbers")
    return Parts(counts, starts)


@dataclass(frozen=True)
class Plan:
    """What each rank sends and receives."""

    sent: list[Parts]
    received: list[Parts]
    gathers: bool

    @classmethod
    def read(cls, path: str, ranks: int, gathers: bool) -> "Plan":
        try:
            entries = json.loads(read_text(path, "metadata file"))["metadata"]
            if len(entries) not in (1, ranks):
                raise ValueError(
                    f"it has {len(entries)} entries, and needs 1 or one for each of {ranks} ranks"
                )
            entries *= ranks // len(entries)
            sent = [parts for entry in entries if (parts := _parts(entry, "send", 1 if gathers else ranks))]
            if gathers:  # Every rank gets the same part.
                sent = [Parts(parts.counts * ranks, parts.starts * ranks) for parts in sent]
            received = []
            for rank, entry in enumerate(entries):
                counts = [parts.counts[rank] for parts in sent]
                given = _parts(entry, "recv", ranks)
                if given and given.counts != counts:
                    raise ValueError(f"rank {rank} is sent {counts}, and its recv_counts are {given.counts}")
                if given and given.overlaps():
                    raise ValueError(f"the parts that rank {rank} receives overlap")
                received.append(given or Parts(counts, [0, *accumulate(counts[:-1])]))
        except stored.MALFORMED as error:
            raise InputError(
                f"Invalid {OPTION}: {path}",
                cause=f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.300}",
            ) from None
        return cls(sent, received, gathers)

    @property
    def busiest(self) -> int:
        """The most elements that one rank sends or receives."""
        sides = self.received if self.gathers else self.sent + self.received
        return max(sum(parts.counts) for parts in sides)

    @property
    def end(self) -> int:
        """The elements that a buffer must have."""
        return max(parts.end for parts in self.sent + self.received)

    def move(self, dtype: str) -> list[bool]:
        """Exchange the data, and say for each rank whether its buffer then holds what the others sent."""

        def given(rank: int, part: slice) -> np.ndarray:
            return ((np.arange(part.start, part.stop) + 7 * rank) % 101 + 1).astype(NUMPY_TYPES[dtype])

        def work(exchange: ThreadExchange) -> bool:
            rank, own, coming = exchange.rank, self.sent[exchange.rank], self.received[exchange.rank]
            packed = np.concatenate([given(rank, part) for part in own.slices()])
            arrived = np.empty(sum(coming.counts), packed.dtype)
            exchange.channel(range(len(self.sent))).all_to_all(arrived, packed, coming.counts, own.counts)
            buffer = np.zeros(coming.end, packed.dtype)
            for place, values in zip(
                coming.slices(), np.split(arrived, np.cumsum(coming.counts)[:-1]), strict=True
            ):
                buffer[place] = values
            return all(
                np.array_equal(buffer[place], given(sender, self.sent[sender].slices()[rank]))
                for sender, place in enumerate(coming.slices())
            )

        return run_ranks(len(self.sent), work)
