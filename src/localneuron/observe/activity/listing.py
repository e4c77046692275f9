"""Tell the monitors and the profiler that a model has been loaded, and later that it has gone."""

import time
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from localneuron.compiler.cost.timing import Machine, host_seconds
from localneuron.device.cores import Core
from localneuron.device.counters import Cost
from localneuron.device.ledger import Booking
from localneuron.observe.activity.records import LoadedModel
from localneuron.observe.profiles import capture

if TYPE_CHECKING:
    from localneuron.device.model import Model


def announce(
    model: "Model", placement: object, cores: Sequence[Core], bookings: Sequence[Booking], began: int
) -> Cost:
    """The model is listed for as long as `placement` lives. Returns what each execution adds to a meter."""
    compiled, sizes, key = model.artifact.compiled, Counter[str](), object()
    for booking in bookings:
        if booking.core is cores[0]:
            sizes.update({category.name: size for category, size in booking.sizes.items()})
    uuid = model.artifact.neff.header.uuid.hex()
    cores[0].record.add(key, LoadedModel(model.id, model.name, uuid, [core.id for core in cores], sizes))
    for core in cores:
        core.meter.loaded()
        capture.note("nrt_load", began, core.id, model_name=model.name)
    weakref.finalize(placement, _withdraw, key, model.name, cores).atexit = False

    machine = Machine(cores[0].claim.table.instance_type, compiled.lnc_size)
    seconds = compiled.schedule.seconds
    return Cost(seconds, seconds + host_seconds(compiled.memory.io, machine), float(compiled.schedule.flops))


def _withdraw(key: object, name: str, cores: Sequence[Core]) -> None:
    cores[0].record.remove(key)
    for core in cores if cores[0].claim.active else ():
        capture.note("nrt_unload", time.time_ns(), core.id, model_name=name)
