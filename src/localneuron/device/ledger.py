"""Accounting for device memory. Bytes are only counted, never allocated, so any model size can be checked."""

import operator
import os
import threading
from bisect import bisect_right, insort
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

from localneuron import differences, events, settings
from localneuron.device import core_table
from localneuron.device.cores import Core
from localneuron.device.memory_report import AllocationLog, Category, Row, Shortage, out_of_memory
from localneuron.locks import fork_safe
from localneuron.status import NrtError, Status
from localneuron.targets.calibration import SCRATCHPAD_DOUBT
from localneuron.targets.chips import FIXED_CODE_BYTES

differences.Matched("Each physical core sets 96 MiB aside for code, on every chip.", "inferred")
_OVERDRAWN = differences.PossibleRefusal(
    "A job that exceeds a core's memory by less than a fifth of its predicted scratchpad.",
    fix="Use a smaller batch or a narrower type, or split the model over several cores.",
)

__all__ = [
    "FIXED_CODE_BYTES",
    "Booking",
    "Category",
    "book",
    "free_bytes",
    "peak_bytes",
    "published_usage",
    "usage",
]

_CATEGORIES = tuple(Category)
_OWNERS_LISTED = 20


class Booking:
    """An allocation of device memory on one core, which lasts until `release`."""

    def __init__(
        self,
        ledger: "_Ledger",
        core: Core,
        owner: str,
        sizes: dict[Category, int],
        model_id: int | None,
        shared_key: Hashable | None,
    ) -> None:
        self.core, self.owner, self.sizes, self.model_id = core, owner, sizes, model_id
        self._ledger = ledger
        self._share = (
            None if shared_key is None else (ledger.bank(core), shared_key, frozenset(sizes.items()))
        )

    def release(self) -> None:
        """Free the bytes. Safe to repeat, and to call from a finalizer: it never waits for the ledger."""
        self._ledger.released.append(self)
        self._ledger.settle()


class _Account:
    """The allocations on one core."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.bookings: dict[Booking, None] = {}
        self.totals = dict.fromkeys(_CATEGORIES, 0)
        self.scratchpads: list[int] = []  # In ascending order.
        self.peak = 0
        self.is_overdrawn = False  # It has held more than fits, by our estimate of its scratchpad.

    def charge(self, booking: Booking, sign: int) -> None:
        for category, size in booking.sizes.items():
            if category is not Category.SCRATCHPAD:
                self.totals[category] += sign * size

    def count_scratchpad(self, booking: Booking, sign: int) -> None:
        if size := booking.sizes.get(Category.SCRATCHPAD):
            if sign > 0:
                insort(self.scratchpads, size)
            else:
                del self.scratchpads[bisect_right(self.scratchpads, size) - 1]
            self.totals[Category.SCRATCHPAD] = max(self.scratchpads[-1:], default=0)

    def publish(self) -> None:
        self.peak = max(self.peak, sum(self.totals.values()))
        self.core.claim.publish(self.core.physical[0], list(self.totals.values()))


class _Ledger:
    """All allocations on the cores of one claim. Callers hold `lock`."""

    def __init__(self, claim: core_table.Claim) -> None:
        self.claim, self.table = claim, claim.table
        self.lock = fork_safe(threading.Lock())
        self.released: deque[Booking] = deque()
        self.chip = claim.table.instance_type.chip
        self.cores_per_bank = self.chip.physical_cores // self.chip.memory_banks
        self.accounts: dict[int, _Account] = {}  # By first physical core.
        self.shares: dict[Hashable, dict[Booking, None]] = {}  # The first booking of each is the one charged.
        self.log = AllocationLog(settings.RT_MEMLOG_MAX_SIZE.get(), [c.name.lower() for c in _CATEGORIES])

    def settle(self) -> None:
        """Apply pending releases. If the ledger is busy, the thread that holds it does so on leaving."""
        while self.released and self.lock.acquire(blocking=False):
            try:
                self.drain()
            finally:
                self.lock.release()

    def drain(self) -> None:
        while self.released:
            booking = self.released.popleft()
            if self.claim.active:
                self.remove(booking)

    def bank(self, core: Core) -> int:
        return core.physical[0] // self.cores_per_bank

    def bank_cores(self, core: Core) -> range:
        first = self.bank(core) * self.cores_per_bank
        return range(first, first + self.cores_per_bank)

    def account(self, core: Core) -> _Account:
        if core.physical[0] not in self.accounts:
            self.accounts[core.physical[0]] = _Account(core)
        return self.accounts[core.physical[0]]

    def booked(self, physical: int) -> Mapping[Category, int]:
        if physical not in self.table.mine:
            return _published(self.table, physical)
        return self.accounts[physical].totals if physical in self.accounts else {}

    def free_bytes(self, core: Core) -> int:
        """The bytes that this core's bank has left. They are negative if it is overdrawn."""
        booked = sum(sum(self.booked(physical).values()) for physical in self.bank_cores(core))
        return self.chip.usable_bytes - booked

    def add(self, booking: Booking) -> Shortage | None:
        core, account = booking.core, self.account(booking.core)
        already_charged = booking._share in self.shares
        growth = {} if already_charged else dict(booking.sizes)
        if scratchpad := booking.sizes.get(Category.SCRATCHPAD):
            growth[Category.SCRATCHPAD] = max(0, scratchpad - account.totals[Category.SCRATCHPAD])

        alone = self.table.mine.issuperset(self.bank_cores(core))
        with nullcontext() if alone else self.table.bank_turn(self.bank(core)):
            free = self.free_bytes(core)
            doubt = SCRATCHPAD_DOUBT * max(scratchpad or 0, account.totals[Category.SCRATCHPAD])
            if fits := sum(growth.values()) <= max(free + doubt, 0):
                account.is_overdrawn |= sum(growth.values()) > max(free, 0)
                account.bookings[booking] = None
                account.count_scratchpad(booking, +1)
                if not already_charged:
                    account.charge(booking, +1)
                if booking._share is not None:
                    self.shares.setdefault(booking._share, {})[booking] = None
                account.publish()
        if not fits:
            core.events.record(events.Demand(self.chip.bank_bytes - free + sum(growth.values())))
            return self._shortage(booking, growth, max(free, 0))
        self._record("alloc", booking, growth)
        if core.events.journal:
            fixed = FIXED_CODE_BYTES * len(core.physical)
            core.events.record(events.Usage(core.id, sum(account.totals.values()) + fixed))
        return None

    def remove(self, booking: Booking) -> None:
        account = self.account(booking.core)
        if booking not in account.bookings:
            return
        del account.bookings[booking]
        before = dict(account.totals)
        account.count_scratchpad(booking, -1)
        sharers = self.shares[booking._share] if booking._share is not None else {booking: None}
        charged = next(iter(sharers)) is booking
        del sharers[booking]
        if charged:
            account.charge(booking, -1)
        if charged and sharers:
            heir = self.account(next(iter(sharers)).core)
            heir.charge(booking, +1)
            heir.publish()  # Before the other, so that no process sees these bytes as free in between.
        account.publish()
        freed = {category: before[category] - account.totals[category] for category in booking.sizes}
        if sharers:
            freed = {Category.SCRATCHPAD: freed.get(Category.SCRATCHPAD, 0)}
        else:
            self.shares.pop(booking._share, None)
        self._record("free", booking, freed)

    def _record(self, action: str, booking: Booking, sizes: Mapping[Category, int]) -> None:
        core, totals = booking.core, self.account(booking.core).totals
        for category, size in sizes.items():
            if size:
                index = _CATEGORIES.index(category)
                self.log.add(action, core.device, core.nc, index, size, booking.model_id)
                if action != "failed":
                    core.meter.booked(index, size, totals[category], sum(totals.values()))

    def _shortage(self, booking: Booking, growth: dict[Category, int], free: int) -> Shortage:
        core, left = booking.core, free
        for category, size in growth.items():  # noqa: B007
            left -= size
            if left < 0:
                break
        self._record("failed", booking, {category: size})
        return Shortage(
            owner=booking.owner,
            device=core.device,
            nc=core.nc,
            category=category,
            size=size,
            needed=sum(growth.values()),
            free=free,
            bank_bytes=self.chip.bank_bytes,
            rows=self._rows(core),
            csv_path=self.log.write_csv(core.device),
        )

    def _rows(self, core: Core) -> list[Row]:
        """Build the out-of-memory table: the bank, then each of its cores with this process's allocations."""
        rows, bank_total, lnc = [], Counter[Category](), len(core.physical)
        for physical in self.bank_cores(core)[::lnc]:
            sizes = _with_fixed(self.booked(physical), lnc)
            bank_total.update(sizes)
            pid = self.table.holder(physical)
            holder = "" if pid in (None, os.getpid()) else f" (PID {pid})"
            rows.append(Row(f"  NC {physical % self.chip.physical_cores // lnc}{holder}", sizes))
            if physical in self.accounts:
                rows += _owner_rows(self.accounts[physical])
        return [Row(f"ND {core.device} HBM {self.bank(core) % self.chip.memory_banks}", bank_total), *rows]


_opening = fork_safe(threading.Lock())


def book(
    core: Core,
    owner: str,
    sizes: Mapping[Category, int],
    *,
    model_id: int | None = None,
    shared_key: Hashable | None = None,
) -> Booking:
    """Allocate all of `sizes` on a core, or log the device's report and raise `NrtError(RESOURCE)`.

    Bookings on one memory bank with equal `shared_key` and `sizes` count once. A core has one scratchpad,
    as large as the largest that is booked there.
    """
    exact = {Category(category): operator.index(size) for category, size in sizes.items()}
    if any(size < 0 for size in exact.values()):
        raise ValueError(f"Cannot book a negative number of bytes: {exact}")
    with _opened(core) as ledger:
        booking = Booking(ledger, core, owner, exact, model_id, shared_key)
        was_overdrawn = (account := ledger.account(core)).is_overdrawn
        shortage = ledger.add(booking)
    if (
        account.is_overdrawn and not was_overdrawn and not differences.is_checking()
    ):  # It has its own finding.
        _OVERDRAWN.warn(
            f"NeuronCore {core.id} may run out of memory",
            cause=f"with {owner}, its predicted memory is a little more than it has",
        )
    if shortage is not None:
        core.meter.failed(Status.RESOURCE)
        raise out_of_memory(shortage)
    return booking


def usage(core: Core) -> dict[Category, int]:
    """The predicted bytes in use on a core, its fixed amount included."""
    with _opened(core) as ledger:
        return _with_fixed(ledger.account(core).totals, len(core.physical))


def peak_bytes(core: Core) -> int:
    """The highest total that `usage` has reached."""
    with _opened(core) as ledger:
        return ledger.account(core).peak + FIXED_CODE_BYTES * len(core.physical)


def free_bytes(core: Core) -> int:
    """The most that one more booking on this core could add."""
    with _opened(core) as ledger:
        return max(ledger.free_bytes(core), 0)


def published_usage(
    table: core_table.CoreTable, among: range | None = None
) -> dict[int, dict[Category, int]]:
    """The use of every physical core that a live process owns. The reader needs no core of its own.

    A logical core's bookings are listed under its first physical core.
    """
    cores = among or range(table.instance_type.physical_cores)
    owned = (core for core in cores if table.holder(core) is not None)
    return {core: _with_fixed(_published(table, core), 1) for core in owned}


def _published(table: core_table.CoreTable, physical: int) -> dict[Category, int]:
    return dict(zip(_CATEGORIES, table.counters(physical), strict=False))


def _with_fixed(booked: Mapping[Category, int], physical_cores: int) -> dict[Category, int]:
    sizes = {category: booked.get(category, 0) for category in _CATEGORIES}
    sizes[Category.MODEL_CODE] += FIXED_CODE_BYTES * physical_cores
    return sizes


def _owner_rows(account: _Account) -> list[Row]:
    """The largest owners on a core. Each shows all that it needs, even what it shares with another."""
    owners: dict[int | str, tuple[str, Counter[Category]]] = {}
    for booking in account.bookings:
        key = booking.owner if booking.model_id is None else booking.model_id
        label = booking.owner if booking.model_id is None else f"NEFF {booking.model_id} ({booking.owner})"
        owners.setdefault(key, (label, Counter()))[1].update(booking.sizes)
    ranked = sorted(owners.values(), key=lambda owner: -owner[1].total())
    if rest := ranked[_OWNERS_LISTED:]:
        ranked[_OWNERS_LISTED:] = [(f"{len(rest)} more", sum((sizes for _, sizes in rest), Counter()))]
    return [Row(f"    {label}", sizes) for label, sizes in ranked]


@contextmanager
def _opened(core: Core) -> Iterator[_Ledger]:
    claim = core.claim
    if not claim.active:
        raise NrtError(
            Status.CLOSED,
            f"NeuronCore {core.id} does not belong to this process",
            cause="the runtime has been closed, or this process was forked from the core's owner",
            fix="Load the model again, in the process that will run it.",
        )
    if claim.ledger is None:
        with _opening:
            claim.ledger = claim.ledger or _Ledger(claim)
    ledger = claim.ledger
    try:
        with ledger.lock:
            ledger.drain()
            yield ledger
    finally:
        ledger.settle()
