"""A JAX job of several processes: the variables that describe it, and the shards that its processes swap.

For a graph with collectives, each process gets the others' shards through the job's coordinator, computes
the merged graph of all the cores, and keeps its own cores' results. So the values are those of one process.
"""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from localneuron import differences, settings
from localneuron.errors import HostError, SettingError
from localneuron.frontends.jax import private
from localneuron.settings import frameworks

_NO_COORDINATOR = differences.NotBuilt(
    "A JAX job of several processes that does not call `jax.distributed.initialize`",
    "JAX's `RuntimeError`, when the platform starts. The processes meet through JAX's coordinator.",
)
_DIFFERENT_GRAPHS = differences.NotBuilt(
    "JAX processes that meet in collectives of different graphs",
    "JAX asks every process to run the same computations, in the same order.",
)
differences.Harmless(
    "In a JAX job of several processes, the devices' `id`s are unique and in order, but not consecutive."
)

_PIECE_BYTES = 2**28  # A message to the coordinator holds less than 2 GiB.
_WAIT_MINUTES = 30  # A peer may be compiling. One that has died is noticed sooner, by JAX's heartbeats.

Shards = list[list[np.ndarray]]  # For each array, its value on each core.


def device_count(cores: int) -> int:
    """Check the job's variables, and return how many of this process's `cores` JAX lists as devices."""
    counts, index = frameworks.PROCESSES_NUM_DEVICES, frameworks.PROCESS_INDEX
    size, own = private.process_count(), private.process_index()
    text, position = counts.get(), index.get()
    if size > 1 and (not text or position is None):
        raise SettingError(
            f"{index.name if text else counts.name} is not set",
            cause=f"a job of {size} processes needs both {counts.name} and {index.name}",
            fix=f"Set them to each process's count of cores, with commas between, and to {own}.",
        )
    if not text:
        return cores
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 6 and int(word) for word in words):
        raise SettingError(
            f"Invalid value for {counts.name}: {text!r}",
            cause="it holds a positive count of cores for each process, with commas between",
        )
    if (position or 0) >= len(words):
        raise SettingError(
            f"Invalid value for {index.name}: {position}",
            cause=f"{counts.name} names {len(words)} processes, numbered from 0",
        )
    if len(words) > 1 and private.coordinator() is None:
        raise _NO_COORDINATOR.error(
            "A JAX job of several processes without a coordinator is not built",
            cause=f"{counts.name} names {len(words)} processes",
            fix="Call jax.distributed.initialize before anything else in JAX.",
        )
    if (len(words), position or 0) != (size, own):
        raise SettingError(
            f"{counts.name} and {index.name} make this process {position or 0} of {len(words)}",
            cause=f"jax.distributed.initialize made it process {own} of {size}",
        )
    if int(words[own]) > cores:
        raise SettingError(
            f"Invalid value for {counts.name}: {text!r}",
            cause=f"this process has {cores} NeuronCores",
            fix=f"Lower it, or change {settings.RT_VISIBLE_CORES.name} or {settings.INSTANCE.name}.",
        )
    return int(words[own])


_rounds: defaultdict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)
_last_keys: dict[tuple[int, ...], str] = {}


def _swap(members: tuple[int, ...], message: bytes) -> dict[int, bytes]:
    """Give `message` to the processes `members`, and return each one's."""
    store, own = private.coordinator(), private.process_index()
    prefix = f"localneuron/{'-'.join(map(str, members))}/{next(_rounds[members])}"
    # The last piece is the first that is short, so it may be empty.
    for piece, start in enumerate(range(0, len(message) + 1, _PIECE_BYTES)):
        store.key_value_set_bytes(f"{prefix}/{own}/{piece}", message[start : start + _PIECE_BYTES])
    messages = {x: message if x == own else _receive(store, prefix, x) for x in members}
    if earlier := _last_keys.get(members):  # All have reached this round, so they have read the last.
        store.key_value_delete(earlier)
    _last_keys[members] = f"{prefix}/{own}"
    return messages


def _receive(store: Any, prefix: str, sender: int) -> bytes:
    pieces: list[bytes] = []
    while not pieces or len(pieces[-1]) == _PIECE_BYTES:
        try:
            key = f"{prefix}/{sender}/{len(pieces)}"
            pieces.append(store.blocking_key_value_get_bytes(key, _WAIT_MINUTES * 60_000))
        except RuntimeError as error:
            raise HostError(
                f"Process {sender} did not join a collective",
                cause=str(error).partition("\n")[0],
                fix="Let every process run the same computations, in the same order.",
            ) from None
    return b"".join(pieces)


def _digest(shards: list[np.ndarray]) -> list[str]:
    return sorted({hashlib.sha256(x.tobytes()).hexdigest() for x in shards})


class Peers:
    """The processes whose cores run one graph together."""

    def __init__(self, owners: Sequence[int], name: str, fingerprint: str) -> None:
        """`owners` has the process of each of the graph's ranks."""
        self._owners, self._members = owners, tuple(sorted(set(owners)))
        self._name, self._fingerprint = name, fingerprint

    def gather(self, inputs: Shards, replicated: Sequence[bool], seed: int) -> tuple[Shards, int]:
        """Return the shards of all ranks, given this process's, and the first process's rounding seed.

        A `replicated` input is sent only if its copies differ, as they may under `check_vma=False`.
        """
        digests = [_digest(x) if is_copy else [] for x, is_copy in zip(inputs, replicated, strict=True)]
        header = json.dumps([self._name, self._fingerprint, seed, digests]).encode()
        headers = {x: json.loads(text) for x, text in _swap(self._members, header).items()}
        for member, (name, fingerprint, *_) in headers.items():
            if fingerprint != self._fingerprint:
                raise _DIFFERENT_GRAPHS.error(
                    "Collectives between different graphs are not built",
                    cause=f"this process runs {self._name}, and the {name} of process {member} differs",
                    fix="Run the same functions in the same order, and pass what differs as an argument.",
                )
        sent = [
            i
            for i, own in enumerate(digests)
            if len(own) != 1 or any(x[3][i] != own for x in headers.values())
        ]
        messages = _swap(self._members, b"".join(x.tobytes() for i in sent for x in inputs[i]))
        gathered = [[shards[0]] * len(self._owners) for shards in inputs]
        offsets = dict.fromkeys(self._members, 0)
        for i in sent:
            like = inputs[i][0]
            for rank, owner in enumerate(self._owners):
                values = np.frombuffer(messages[owner], like.dtype, like.size, offsets[owner])
                gathered[i][rank] = values.reshape(like.shape).copy()
                offsets[owner] += like.nbytes
        return gathered, headers[self._members[0]][2]
