"""Capture this process's system profile, and a device profile of each NEFF on each core that runs it."""

import atexit
import math
import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localneuron import differences
from localneuron.device.instance import Instance
from localneuron.errors import HostError
from localneuron.files import atomic_write, make_folder
from localneuron.observe.profiles import ntff, trace
from localneuron.observe.profiles.joined import JoinedProfile
from localneuron.settings import observing
from localneuron.status import Status

differences.Harmless(
    "`profiler.profile` ignores `port`, `target` and `traced_only`: it captures all of its own process.",
    "inferred",
)
differences.Harmless(
    "`xp.trace` makes one attempt, at one level, whatever `num_tracing_attempts` and the tracer levels say.",
    "inferred",
)

if TYPE_CHECKING:
    from localneuron.device.cores import Core
    from localneuron.device.model import Model

_SAMPLE_SECONDS = 0.1
_SAMPLES_AT_ONE_RATE = 600  # After so many the interval doubles, so a week's run takes under 9,000.


@dataclass(frozen=True)
class Wanted:
    system: bool = True
    device: bool = True
    duration_ns: float = math.inf
    offset_ns: int = 0
    joins_executions: bool = False  # A core has one device profile, and not one for each NEFF.
    subfolder: str = ""  # Of the process's folder, so that each session has its own.
    # Each of these replaces a setting of the runtime, unless it is None.
    cores: Sequence[range] | None = None
    events_per_core: int | None = None
    samples_cpu: bool | None = None
    samples_memory: bool | None = None


def model_number(neff_id: str) -> int:
    """Return the number that names a NEFF in a profile's files."""
    return int(neff_id[:16], 16) if re.fullmatch("[0-9a-f]+", neff_id) else 0


class Session:
    def __init__(self, instance: Instance, root: str | os.PathLike[str], wanted: Wanted) -> None:
        self._types = [*trace.types_named(observing.RT_INSPECT_TYPES.get()), "framework"]
        self._cores = wanted.cores or observing.RT_INSPECT_CORES.get()
        most = observing.RT_INSPECT_MAX_EVENTS.get()
        per_core = wanted.events_per_core or observing.RT_INSPECT_EVENTS_PER_CORE.get()
        self.folder = make_folder(Path(root, f"{instance.id}_pid_{os.getpid()}", wanted.subfolder).absolute())
        self._wants_device, self._joins = wanted.device, wanted.joins_executions
        self._samples_cpu, self._samples_memory = (
            observing.RT_INSPECT_CPU.get() if wanted.samples_cpu is None else wanted.samples_cpu,
            observing.RT_INSPECT_MEMORY.get() if wanted.samples_memory is None else wanted.samples_memory,
        )
        self._joined: dict[int, JoinedProfile] = {}  # By core.
        self._profiles: dict[tuple[int, int], ntff.DeviceProfile] = {}  # To join, by model and core.
        self._pid = os.getpid()
        if self._joins:
            atexit.register(self.close)
        self._begins = time.time_ns() + wanted.offset_ns
        self._ends = self._begins + int(min(wanted.duration_ns, 2**62))
        self._seen: dict[tuple[int, int], int] = {}  # For a model on a core, its subject, or 0 for none.
        self._timelines: dict[str, ntff.DeviceProfile] = {}
        self._lock, self.stopped = threading.RLock(), threading.Event()
        self._writer: trace.Writer | None = None
        if wanted.system:
            rank = os.environ.get("RANK", "")
            about = {"instance_id": instance.id, "rank": int(rank) if rank.isdecimal() else None}
            try:
                self._writer = trace.Writer(self.folder, most, per_core, types=self._types, **about)
            except OSError as error:
                raise HostError(f"Cannot write in {self.folder}", cause=str(error.strerror)) from None
            threading.Thread(target=self._sample, args=(self._writer,), daemon=True, name="profile").start()

    def close(self) -> None:
        self.stopped.set()
        atexit.unregister(self.close)
        try:
            with self._lock:
                for joined in self._joined.values() if self._pid == os.getpid() else ():
                    joined.write()
        except HostError as error:
            self._give_up(error)

    def _follows(self, core: int) -> bool:
        return self._cores is None or core == trace.NO_CORE or any(core in ids for ids in self._cores)

    def executed(self, model: "Model", core: "Core", start: int, status: Status = Status.SUCCESS) -> None:
        end = time.time_ns()
        if not self._begins <= start <= self._ends:
            return
        try:
            subject = None if status else self._seen.get((model.id, core.id))
            if subject is None:
                subject = self._first_execution(model, core, status)
            if subject and self._writer:
                self._writer.add(subject, core.id, start, end - start)
            if self._joins and not status and (profile := self._profiles.get((model.id, core.id))):
                with self._lock:
                    self._joined[core.id].add(profile)
        except (OSError, HostError) as error:
            self._give_up(error)
        if status and status is Status.EXEC_COMPLETED_WITH_NUM_ERR:
            self.note("numerical_err", end, core.id, model_name=model.name)

    def _first_execution(self, model: "Model", core: "Core", status: Status) -> int:
        neff, subject = model.artifact.neff, 0
        schedule, number = neff.compiled.schedule, model_number(neff.header.uuid.hex())
        if self._follows(core.id):
            if self._wants_device and not status:
                self._write_device_profile(model, core, number)
            if self._writer and {"nrt_execute", *trace.HARDWARE}.intersection(self._types):
                subject = self._writer.subject(
                    (number, status),
                    "nrt_execute",
                    model_name=model.name,
                    model_id=str(number),
                    flop_count=schedule.flops,
                    status=f"NRT_{status.name}",
                    predicted_ns=0 if status else round(schedule.seconds * 1e9),
                    predicted_collectives_ns=0 if status else round(schedule.collectives * 1e9),
                )
        if not status:
            self._seen[model.id, core.id] = subject
        return subject

    def _write_device_profile(self, model: "Model", core: "Core", number: int) -> None:
        from localneuron.observe.profiles import timeline

        with self._lock:
            if (key := str(number)) not in self._timelines:
                with atomic_write(self.folder / f"neff_{number}.neff") as file:
                    file.write(model.artifact.data)
                self._timelines = {key: timeline.of_neff(model.artifact.neff, core.instance.type)}
            profile = replace(self._timelines[key], device=core.device, nc=core.nc)
            if self._joins:
                path = self.folder / f"profile_nc_{core.id}_session_0.ntff"
                self._joined.setdefault(core.id, JoinedProfile(path, f"PID {self._pid}, NC {core.id}"))
                self._profiles[model.id, core.id] = profile
                return
        ntff.write(self.folder / f"{number}_instid_0_vnc_{core.id}.ntff", profile)

    def note(
        self, type: str, start: int, core: int | None, name: str = "", size: int = 0, **details: Any
    ) -> None:
        """Record an event that began at `start` and has just ended."""
        end, writer, core = time.time_ns(), self._writer, trace.NO_CORE if core is None else core
        is_in_time = self._begins <= end and start <= self._ends
        if writer and is_in_time and type in self._types and self._follows(core):
            try:
                subject = writer.subject((type, name, *details.values()), type, name, **details)
                writer.add(subject, core, start, end - start, size)
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """End the profile after a write error, which must not fail the program that is being profiled."""
        self._ends = 0
        print(f"[localneuron] The profile in {self.folder} ends here: {error}", file=sys.stderr)

    def _sample(self, writer: trace.Writer) -> None:
        import psutil

        samples = 0
        psutil.cpu_percent(percpu=True)
        with suppress(OSError):
            while (now := time.time_ns()) <= self._ends:
                if now >= self._begins and self._samples_memory:
                    memory = psutil.virtual_memory()
                    writer.append(trace.MEMORY, [now, memory.total - memory.available, memory.percent])
                if self.stopped.wait(_SAMPLE_SECONDS * 2 ** (samples // _SAMPLES_AT_ONE_RATE)):
                    return
                samples, shares = samples + 1, psutil.cpu_percent(percpu=True)
                if now >= self._begins and self._samples_cpu:
                    writer.append(trace.CPU, [now, shares])
