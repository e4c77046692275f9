"""Publish this process's cores and loaded models for the monitors, and keep its sysfs files up to date."""

import atexit
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from localneuron import events
from localneuron.device.core_table import Claim
from localneuron.errors import HostError
from localneuron.events import EventBus
from localneuron.observe.activity import sysfs
from localneuron.observe.activity.records import LoadedModel, Record

_SECONDS = 0.5
_MOST_SHARE = 0.005  # Of a CPU. With many busy devices the files are written more rarely.


class SysfsUpdater:
    def __init__(self, claim: Claim, devices: Sequence[int]) -> None:
        self._claim, self._devices = claim, devices
        self._root = sysfs.tree_of(claim.table.folder)
        self._stopped, self._lock = threading.Event(), threading.RLock()
        self._seen: dict[int, object] = {}
        atexit.register(self.stop)
        with suppress(RuntimeError):  # No thread can start, and the files are still right at the end.
            threading.Thread(target=self._update_periodically, daemon=True, name="sysfs").start()

    def stop(self) -> None:
        """Write the last counts, with this process's memory as freed."""
        atexit.unregister(self.stop)
        if self._claim.active:  # A forked child has neither the thread nor the cores.
            self._stopped.set()
            self._update(is_leaving=True)

    def _update_periodically(self) -> None:
        spent = 0.0
        while not self._stopped.wait(max(_SECONDS, spent / _MOST_SHARE)):
            start = time.thread_time()
            is_first = not self._seen  # That pass also imports, and visits the idle devices.
            self._update(is_leaving=False)
            spent = 0.0 if is_first else time.thread_time() - start

    def _update(self, is_leaving: bool) -> None:
        if not os.path.isdir(self._root):
            return
        table = self._claim.table
        # A full disk costs the readers their view, which is no reason to fail a program.
        with self._lock, suppress(HostError, OSError):
            if is_leaving or not self._stopped.is_set():
                for device in self._devices:
                    now = sysfs.fingerprint(table, device)
                    if is_leaving or self._seen.get(device) != now:
                        sysfs.update(table, device, gone=set(table.mine) if is_leaving else ())
                        self._seen[device] = now


class Publisher:
    def __init__(self, bus: EventBus) -> None:
        self._of_claim: dict[object, tuple[Record, SysfsUpdater]] = {}
        bus.subscribe(self._cores_taken, events.CoresTaken)
        bus.subscribe(self._cores_released, events.CoresReleased)
        bus.subscribe(self._loaded, events.Loaded)

    def _cores_taken(self, event: events.CoresTaken) -> None:
        claim, devices = event.cores[0].claim, sorted({core.device for core in event.cores})
        self._of_claim[claim] = Record(event.cores), SysfsUpdater(claim, devices)

    def _cores_released(self, event: events.CoresReleased) -> None:
        self._of_claim.pop(event.cores[0].claim)[1].stop()

    def _loaded(self, event: events.Loaded) -> None:
        model, cores, sizes, key = event.model, event.placement.cores, Counter[str](), object()
        for booking in event.placement.bookings:
            if booking.core is cores[0]:
                sizes.update({category.name: size for category, size in booking.sizes.items()})
        record, uuid = self._of_claim[cores[0].claim][0], model.artifact.neff.header.uuid.hex()
        record.add(key, LoadedModel(model.id, model.name, uuid, [core.id for core in cores], sizes))
        weakref.finalize(event.placement, record.remove, key).atexit = False
