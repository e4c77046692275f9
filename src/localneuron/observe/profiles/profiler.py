"""The observer that starts and stops a process's profile, and gives it the simulation's events."""

import math
import os
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from localneuron import events
from localneuron.device.cores import Core
from localneuron.device.instance import Instance
from localneuron.errors import InputError
from localneuron.events import EventBus
from localneuron.settings import observing

if TYPE_CHECKING:
    from localneuron.observe.profiles.capture import Session

_NOTED = (
    *(events.Finished, events.Loaded, events.Transfer, events.Collective),
    *(events.Compile, events.Fallback, events.Step),
)


class Profiler:
    def __init__(self, bus: EventBus) -> None:
        self._bus = bus
        self.session: Session | None = None
        self._first_core: int | None = None  # The one that a lazy framework uses.
        bus.subscribe(self._on_life_event, events.Starting, events.CoresTaken, events.Loaded, events.Forked)

    def start(self, instance: Instance, root: str | os.PathLike[str], **wanted: Any) -> "Session":
        """Start a profile in `root`. `wanted` holds the fields of `capture.Wanted`."""
        from localneuron.observe.profiles.capture import Session, Wanted

        if self.session:
            raise InputError(
                "A profile is already being captured",
                cause=f"this process is writing one to {self.session.folder}",
                fix=f"Stop that one first, and use either {observing.RT_INSPECT_ENABLE.name} or the "
                "profiler.",
            )
        self.session = Session(instance, root, Wanted(**wanted))
        self._bus.subscribe(self._on_event, *_NOTED)
        return self.session

    def stop(self, session: "Session") -> None:
        session.close()
        if self.session is session:
            self._forget_session()

    def _forget_session(self) -> None:
        self.session = None
        self._bus.unsubscribe(self._on_event)

    def note(self, type: str, start: int, core: int | None = None, **details: Any) -> None:
        """Record an event that began at `start` and has just ended."""
        if session := self.session:
            session.note(type, start, core, **details)

    def _follow_settings(self, instance: Instance) -> None:
        if observing.RT_INSPECT_ENABLE.get():
            self.start(
                instance,
                observing.RT_INSPECT_OUTPUT_DIR.get(),
                system=observing.RT_INSPECT_SYSTEM.get(),
                device=bool(mode := observing.RT_INSPECT_DEVICE.get()),
                joins_executions=mode == "session",
                duration_ns=observing.RT_INSPECT_DURATION.get() or math.inf,
                offset_ns=observing.RT_INSPECT_OFFSET.get(),
            )
        elif folder := observing.PROFILE.get():
            self.start(instance, folder, system=False)

    def _on_life_event(self, event: object) -> None:
        match event:
            case events.Starting(instance) if self.session is None:
                self._follow_settings(instance)
            case events.CoresTaken(cores):
                self._first_core = cores[0].id
            case events.Loaded(model, placement):
                weakref.finalize(placement, self._unloaded, model.name, placement.cores).atexit = False
            case events.Forked():
                self._forget_session()

    def _unloaded(self, name: str, cores: Sequence[Core]) -> None:
        for core in cores if cores[0].claim.active else ():
            self.note("nrt_unload", time.time_ns(), core.id, model_name=name)

    def _on_event(self, event: Any) -> None:
        if type(event) is events.Finished:  # First, since it is on every call's path.
            return self.session.executed(*event) if self.session else None
        start, core = time.time_ns() - round(getattr(event, "host_seconds", 0) * 1e9), self._first_core
        match event:
            case events.Loaded(model, placement, began):
                for each in placement.cores:
                    self.note("nrt_load", began, each.id, model_name=model.name)
            case events.Transfer(to_device, nbytes):
                self.note("nrt_tensor_write" if to_device else "nrt_tensor_read", start, core, size=nbytes)
            case events.Collective(operator, nbytes, ranks):
                self.note("cc_exec", start, core, size=nbytes, operator=operator, ranks=len(ranks))
            case events.Compile(name):
                self.note("framework", start, name=f"Compile {name}")
            case events.Fallback(operator, source):
                self.note("framework", start, name=f"CPU fallback {operator}", source=str(source))
            case events.Step():
                self.note("framework", start, name="mark_step")
