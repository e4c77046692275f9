"""Connect the ranks of a job. Each publishes its address in a store, and reads those of the others.

Anyone who can reach the store can write to it, and gloo accepts any caller, so neither is trusted. The ranks
authenticate each other with the job's secret.
"""

import fcntl
import hmac
import ipaddress
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch.distributed as dist

from localneuron import network, settings
from localneuron.device import instance, state
from localneuron.device.collectives import mesh
from localneuron.device.collectives.calls import named
from localneuron.device.collectives.hangs import WAITING_TEXT, HangError
from localneuron.device.collectives.job import notice_seconds
from localneuron.device.cores import Core
from localneuron.errors import DeviceError, HostError, SettingError, warn
from localneuron.frontends.torch.distributed import liveness
from localneuron.network import LOOPBACK
from localneuron.simulations import current_simulation

PROOF_BYTES = 32


def job_secret() -> bytes:
    """Return the secret that the user set, or else the one in the state folder, created on first use."""
    if given := settings.JOB_SECRET.get():
        return os.fsencode(given)
    with open(state.open_file(os.path.join(instance.home_folder(), "jobs"), "secret"), "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if len(stored := file.read()) < PROOF_BYTES:
            file.seek(0)
            file.write(stored := secrets.token_bytes(PROOF_BYTES))
        return stored


def proof(key: bytes, *parts: object) -> bytes:
    """Return the HMAC of `parts`, which must be plain values such as numbers and strings."""
    return hmac.digest(key, repr(parts).encode(), "sha256")


_ROOT_PORT = 62182
_STORE_TIMEOUT = timedelta(seconds=20)  # For a store that is known to be listening.
_POLL_SECONDS = 0.05
_LIVENESS_CHECK_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 1800  # A rank that has not started has no state to judge by. PyTorch waits as long.

Address = tuple[str, int]


class RankInfo(NamedTuple):
    """What a rank publishes about itself, with a signature."""

    world_size: int
    host: str
    port: int
    instance: str
    core: int
    nonce: str  # New for each job, so that nothing from an earlier one can be replayed.
    proof: str = ""

    def signed(self, rank: int, secret: bytes) -> "RankInfo":
        return self._replace(proof=proof(secret, rank, *self[:-1]).hex())

    def is_signed(self, rank: int, secret: bytes) -> bool:
        return hmac.compare_digest(repr(self).encode(), repr(self.signed(rank, secret)).encode())


class Joined(NamedTuple):
    rank: int
    store: dist.Store
    infos: dict[int, RankInfo]
    mesh: mesh.Mesh
    is_authenticated: bool  # Every rank has the same secret.


def _launcher_address() -> Address | None:
    host, port = settings.MASTER_ADDR.get(), settings.MASTER_PORT.get()
    return (host, port) if host and port and settings.USE_AGENT_STORE.get() else None


def _client(address: Address, timeout: timedelta = _STORE_TIMEOUT) -> dist.Store:
    store = dist.TCPStore(*address, is_master=False, timeout=timeout, wait_for_workers=False)
    return _prefixed(store)


def _prefixed(store: dist.Store) -> dist.Store:
    """Prefix the keys with the restart count, because torchrun keeps its store across restarts."""
    return dist.PrefixStore(f"localneuron/{settings.RESTART_COUNT.get()}", store)


def open_beacon() -> None:
    """Let other nodes detect that this worker exits before it joins. Any error recurs in `join`."""
    with suppress(OSError, RuntimeError):
        if (address := _launcher_address()) and liveness.needs_beacon():
            liveness.publish_beacon(_client(address), _listener((_own_host(address), 0), socket.SOMAXCONN))


class _Waiter:
    """Waits for other ranks to join, until they have exited or the time is up."""

    def __init__(self, rank: int) -> None:
        self._rank, address = rank, _launcher_address()
        self.launcher = _client(address) if address else None
        self._began = self._warned = self._checked = time.monotonic()

    def until(self, is_done: Callable[[], object], absent: Callable[[], list[int]], place: str) -> None:
        while not is_done():
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - self._checked > _LIVENESS_CHECK_SECONDS and (ranks := absent()):
                self._checked = time.monotonic()
                self._check_absent(ranks, place)

    def _check_absent(self, absent: list[int], place: str) -> None:
        waits = f"rank {self._rank} waits at its first collective"
        if gone := self.launcher and liveness.exited_ranks(self.launcher, absent):
            raise HangError(
                WAITING_TEXT,
                cause=f"{named(gone)} never arrived, and ended before any collective; {waits}",
                fix="See why it ended. Every rank must make this call, under no condition of its own.",
            )
        cause = f"{waits}, and {named(absent)} has not yet come to {place}"
        fix = f"Check that every rank was started, with the same {settings.WORLD_SIZE.name} and address."
        if self._checked - self._began > _LONGEST_WAIT_SECONDS:
            raise HangError(WAITING_TEXT, cause=cause, fix=fix)
        if self._checked - self._warned > notice_seconds():
            self._warned = self._checked
            warn(f"{WAITING_TEXT} (waited {notice_seconds()} sec) - retrying", cause=cause, fix=fix)


def _resolved(address: Address) -> Address:
    try:
        return network.resolve(address[0]), address[1]
    except socket.gaierror as error:
        fix = f"Check {settings.RT_ROOT_COMM_ID.name} and {settings.MASTER_ADDR.name}."
        raise HostError(f"Cannot find the host {address[0]!r}", cause=str(error.strerror), fix=fix) from None


def _listener(address: Address, backlog: int) -> socket.socket:
    host, port = _resolved(address)
    try:
        return socket.create_server((host, port), family=network.family_of(host), backlog=backlog)
    except OSError as error:
        raise HostError(
            f"Cannot listen for the job's ranks on {address[0]}:{address[1]}",
            cause=os.strerror(error.errno or 0),
            fix=f"Set {settings.RT_ROOT_COMM_ID.name} to an address of rank 0's host, with a free port.",
        ) from None


def _own_host(towards: Address) -> str:
    return network.address_towards(*_resolved(towards))


def _root_store(root: Address, rank: int, size: int, wait: _Waiter) -> dist.Store:
    host, port = _resolved(root)
    if rank == 0:
        fd = _listener(root, size).detach()
        return _prefixed(
            dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
        )

    def is_listening() -> bool:
        with suppress(OSError), socket.create_connection((host, port), _LIVENESS_CHECK_SECONDS):
            return True
        return False

    wait.until(is_listening, lambda: [0], f"{root[0]}:{port}")
    return _client((host, port))


def _world_size_mismatch(rank: int, size: int, other: int, info: RankInfo) -> DeviceError:
    return DeviceError(
        "The ranks disagree on the world size",
        cause=f"{settings.WORLD_SIZE.name} is {size} on rank {rank}, and {info.world_size} on rank {other}",
        fix="Start every node with the same --nnodes and --nproc_per_node.",
    )


def _unauthenticated(rank: int, place: str) -> HostError:
    return HostError(
        f"A process that does not belong to this job came to {place} as rank {rank}",
        cause="it does not have the job's secret",
        fix=f"If it is yours, start every rank as one user, with the same {settings.HOME.name}, or give them "
        f"all one {settings.JOB_SECRET.name}.",
    )


def _exchange_infos(
    store: dist.Store,
    rank: int,
    ranks: Sequence[int],
    own: RankInfo,
    wait: _Waiter,
    place: str,
    required: bytes | None,
    is_reused: bool,
) -> dict[int, RankInfo]:
    """Publish this rank's info and read all the others'. Each must be signed with `required`, if given."""
    size = own.world_size
    # One launch may run several scripts in turn, and each publishes under keys of its own.
    turn = store.add(f"joins/{rank}", 1)
    if turn > 1 and not is_reused:
        cause = f"two processes have come to {place} as rank {rank}"
        fix = f"Give each process a {settings.RANK.name}, and each job a {settings.RT_ROOT_COMM_ID.name}."
        raise DeviceError(f"Rank {rank} is taken", cause=cause, fix=fix)

    def read(other: int) -> RankInfo:
        wait.until(
            lambda: store.check([f"card/{turn}/{other}"]),
            lambda: [r for r in ranks if other <= r != rank and not store.check([f"card/{turn}/{r}"])],
            place,
        )
        try:
            info = RankInfo(*json.loads(store.get(f"card/{turn}/{other}")))
        except (ValueError, TypeError):
            raise _unauthenticated(other, place) from None
        if required and not info.is_signed(other, required):
            raise _unauthenticated(other, place)
        return info

    # Read rank 0's first: if it rejects this rank's info, it exits and its store goes with it.
    first = own if rank == 0 else read(0)
    store.set(f"card/{turn}/{rank}", json.dumps(own))
    infos = {}
    for other in ranks:
        info = infos[other] = own if other == rank else first if other == 0 else read(other)
        if info.world_size != size:
            raise _world_size_mismatch(rank, size, other, info)
    return infos


def join_as_worker(given: dist.Store | None = None, ranks: Sequence[int] = ()) -> Joined:
    """Join as the rank that the launcher's variables name."""
    rank, size, core = settings.RANK.get(), settings.WORLD_SIZE.get(), current_simulation().worker_core()
    if rank >= size:
        cause, fix = f"{settings.WORLD_SIZE.name} is {size}", f"Number the ranks from 0 to {size - 1}."
        raise SettingError(f"Invalid value for {settings.RANK.name}: '{rank}'", cause=cause, fix=fix)
    return join(rank, size, core, settings.local_worker().size == size, given, ranks)


def is_root_local() -> bool:
    """Whether rank 0 listens on loopback, where only this host's ranks can reach it."""
    root = settings.RT_ROOT_COMM_ID.get()
    return root is None or ipaddress.ip_address(_resolved(root)[0]).is_loopback


def join(
    rank: int,
    size: int,
    core: Core,
    is_local: bool,
    given: dist.Store | None = None,
    ranks: Sequence[int] = (),
) -> Joined:
    """Find the other ranks, authenticate them, and connect to each. If `is_local`, all are on this host.

    They meet in the `given` store, if there is one. `ranks` are those that run, if not all do.
    """
    launcher = _launcher_address()
    default_host = LOOPBACK if is_local else settings.MASTER_ADDR.get() or LOOPBACK
    root = settings.RT_ROOT_COMM_ID.get() or launcher or (default_host, _ROOT_PORT)
    place, secret = "the process group's store" if given else f"{root[0]}:{root[1]}", job_secret()
    try:
        wait = _Waiter(rank)
        reused = _prefixed(given) if given else wait.launcher if root is launcher else None
        store = reused or _root_store(root, rank, size, wait)
        host = LOOPBACK if is_local else _own_host(root)
        with _listener((host, 0), size) as listener:
            node, port = (
                f"{socket.gethostname()}/{current_simulation().instance.id}",
                listener.getsockname()[1],
            )
            own = RankInfo(size, host, port, node, core.id, secrets.token_hex(16)).signed(rank, secret)
            # Several nodes have a common secret only if the user gives them one, or one state folder.
            required = secret if is_local or settings.JOB_SECRET.get() else None
            infos = _exchange_infos(
                store, rank, ranks or range(size), own, wait, place, required, bool(reused)
            )
            is_authenticated = all(info.is_signed(other, secret) for other, info in infos.items())
            key = proof(secret if is_authenticated else b"", *infos.values())
            addresses = {other: (info.host, info.port) for other, info in infos.items()}
            peers = mesh.connect(rank, listener, addresses, partial(proof, key))
    except (dist.DistError, OSError) as error:
        raise HostError(
            f"Rank {rank} cannot join its job at {place}",
            cause=f"rank 0 has ended, or another program has that port: {str(error).splitlines()[0]}",
            fix=f"See rank 0's output, or set {settings.RT_ROOT_COMM_ID.name} to a free port.",
        ) from None
    return Joined(rank, store, infos, mesh.Mesh(peers), is_authenticated)
