"""Tell the monitors which cores this process holds, and which models it has loaded."""

import weakref
from collections import Counter

from localneuron import events
from localneuron.events import EventBus
from localneuron.observe.activity.records import LoadedModel, Record
from localneuron.observe.activity.sysfs_updater import SysfsUpdater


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
