"""`neuron-monitor`: a line of JSON about the instance and its processes, each period."""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from localneuron import differences, version
from localneuron.cli.command import add_version_argument, run_command
from localneuron.cli.neuron_monitor import config, groups
from localneuron.cli.neuron_monitor.config import Metric
from localneuron.cli.neuron_monitor.groups import Moment, Period, Table
from localneuron.observe.activity.records import Process
from localneuron.simulations import current_simulation

differences.Matched("A group that is not yet due is given again, with `repeated` set.", "inferred")

REPEATED = "repeated"  # Marks a group that has not been updated since the last report.
_FIRST_SECONDS = 0.1
_TOLERANCE = 1e-3


@dataclass
class _ScheduledGroup:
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
        """Measure the group. An ended process is reported once more if it worked since the last time."""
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


def _report(tracks: Sequence[_ScheduledGroup], now: Moment) -> Table:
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


def _reports(metrics: Sequence[Metric]) -> Iterator[Table]:
    """Yield reports for ever, each group at its own period. The first comes at once and has every group."""
    now = Moment.now()
    tracks = [_ScheduledGroup(metric, now, now.device.time + _FIRST_SECONDS) for metric in metrics]
    while True:
        time.sleep(max(min(track.due for track in tracks) - time.monotonic(), 0))
        now = Moment.now(now)
        for track in tracks:
            if (late := now.device.time + _TOLERANCE - track.due) >= 0:
                track.update(now)
                track.due += (late // track.metric.seconds + 1) * track.metric.seconds
        yield _report(tracks, now)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="neuron-monitor", description="Stream reports as JSON. The device's figures are predicted."
    )
    parser.add_argument("-c", "--config-file", help="the groups and periods (default: all, every 5 s)")
    parser.add_argument("--verbose", type=int, choices=range(5), default=0, help="what to log on stderr")
    add_version_argument(parser)
    args = parser.parse_args(argv)
    return run_command(lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    def log(level: int, text: str) -> None:
        if args.verbose >= level:
            print(f"neuron-monitor: {text}", file=sys.stderr)

    metrics = config.default() if args.config_file is None else config.read(args.config_file)
    log(1, f"watching {current_simulation().instance.state_folder}")
    for metric in metrics:
        log(2, f"{metric.group} every {metric.seconds:g} s")
    for report in _reports(metrics):
        log(3, f"reporting PIDs {[runtime['pid'] for runtime in report['neuron_runtime_data']]}")
        print(json.dumps(report, separators=(",", ":")), flush=True)
    return 0
