"""Put the groups together into reports, each group at its own pace."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from localneuron import differences, version
from localneuron.cli.neuron_monitor import groups
from localneuron.cli.neuron_monitor.config import Metric
from localneuron.cli.neuron_monitor.groups import Moment, Period, Table
from localneuron.observe.activity.records import Process

differences.Matched(
    "A group that is not yet due is given again, with `repeated` set.",
    "inferred",
)

REPEATED = "repeated"  # Marks a group that has not been updated since the last report.
_FIRST_SECONDS = 0.1
_TOLERANCE = 1e-3


@dataclass
class _Track:
    metric: Metric
    start: Moment
    due: float
    latest: dict[str, Table] = field(default_factory=dict)  # By process, or under "" for the system.

    def watches(self, process: Process) -> bool:
        return self.metric.tags is not None and self.metric.tags.search(process.tag) is not None

    def measure(self, period: Period, process: Process | None = None) -> Table:
        name = self.metric.group
        body = groups.OF_PROCESS[name](period, process) if process else groups.OF_SYSTEM[name](period)
        return {"period": period.seconds, **body, "error": ""}

    def update(self, now: Moment) -> None:
        """A process that has ended is reported once more if it did anything since the last time."""
        period = Period(self.start, now)
        if self.metric.tags is None:
            self.latest = {"": self.measure(period)}
        else:
            self.latest = {
                key: self.measure(period, process)
                for key, process in now.device.processes.items()
                if self.watches(process)
                and (process.is_alive or now.device.has_worked(process, self.start.device))
            }
        self.start = now

    def entry(self, now: Moment, process: Process | None = None) -> Table:
        known = self.latest.get(process.key if process else "")
        if known and self.start is now:
            return known
        return (known or self.measure(Period(now, now), process)) | {REPEATED: True}


def _report(tracks: Sequence[_Track], now: Moment) -> Table:
    runtimes = []
    for key, process in now.device.processes.items():
        watching = [track for track in tracks if track.watches(process)]
        if any(process.is_alive or (track.start is now and key in track.latest) for track in watching):
            report: Table = {}
            for track in watching:  # Where two filters match, the first to name a group sets its period.
                report.setdefault(track.metric.group, track.entry(now, process))
            about = {"pid": process.pid, "address": "", "neuron_runtime_tag": process.tag, "error": ""}
            runtimes.append(about | {"report": report})
    return {
        "neuron_runtime_data": runtimes,
        "system_data": {track.metric.group: track.entry(now) for track in tracks if not track.metric.tags},
        "instance_info": groups.instance_info(),
        "neuron_hardware_info": groups.neuron_hardware_info(),
        "localneuron": {"version": version.LOCALNEURON, "device_figures": "predicted"},
    }


def stream(metrics: Sequence[Metric]) -> Iterator[Table]:
    """The first report comes at once, and has every group."""
    now = Moment.now()
    tracks = [_Track(metric, now, now.device.time + _FIRST_SECONDS) for metric in metrics]
    while True:
        time.sleep(max(min(track.due for track in tracks) - time.monotonic(), 0))
        now = Moment.now(now)
        for track in tracks:
            if (late := now.device.time + _TOLERANCE - track.due) >= 0:
                track.update(now)
                track.due += (late // track.metric.seconds + 1) * track.metric.seconds
        yield _report(tracks, now)
