"""`neuron-monitor`: a line of JSON about the instance and its processes, each period."""

import argparse
import json
import sys
from collections.abc import Sequence

from localneuron.cli.command import run_command
from localneuron.cli.neuron_monitor import config, reports
from localneuron.simulations import current_simulation


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="neuron-monitor", description="Stream reports as JSON. The device's figures are predicted."
    )
    parser.add_argument("-c", "--config-file", help="the groups and periods (default: all, every 5 s)")
    parser.add_argument("--verbose", type=int, choices=range(5), default=0, help="what to log on stderr")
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
    for report in reports.stream(metrics):
        log(3, f"reporting PIDs {[runtime['pid'] for runtime in report['neuron_runtime_data']]}")
        print(json.dumps(report, separators=(",", ":")), flush=True)
    return 0
