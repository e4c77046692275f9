"""`neuron-monitor-prometheus.py`: serve the monitor's stream to Prometheus."""

import argparse
import json
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from localneuron.cli.command import add_address_arguments, listening, run_command
from localneuron.cli.neuron_monitor import kubernetes, samples
from localneuron.cli.neuron_monitor.samples import Labels

_NAME = "neuron-monitor-prometheus.py"
_MOST_ENDED = 12_000  # Counters of processes that have ended: those of the last thousand tags.


class _Latest(Collector):
    def __init__(self) -> None:
        self._values: dict[tuple[str, Labels], float] = {}

    def update(self, values: dict[tuple[str, Labels], float]) -> None:
        """Take a new report. Gauges end with their process, but counters stay so that they are scraped."""
        counts = {key: value for key, value in self._values.items() if samples.is_count(key[0])}
        fresh = {key: value + counts.pop(key, 0) for key, value in values.items()}
        self._values = dict(list(counts.items())[-_MOST_ENDED:]) | fresh

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for (name, labels), value in self._values.items():
            if name not in families:
                kind = "counter" if samples.is_count(name) else "gauge"
                families[name] = Metric(name.removesuffix("_total"), samples.HELP[name], kind)
            families[name].add_sample(name, dict(labels), value)
        yield from families.values()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=_NAME, description="Serve neuron-monitor's stream to Prometheus.")
    add_address_arguments(parser, 8000, "-p")
    parser.add_argument(
        "--enable-k8s-info",
        action="store_true",
        help=f"label cores with their pods, from {kubernetes.NAME} before or after this script in the pipe",
    )
    args = parser.parse_args(argv)
    return run_command(lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    registry = CollectorRegistry()
    registry.register(latest := _Latest())
    with listening(args):
        start_http_server(args.port, args.address, registry)
    for report in samples.read_reports(_NAME):
        pods = {}
        if args.enable_k8s_info:
            if kubernetes.KEY not in report:
                print(json.dumps(report), flush=True)
            pods = kubernetes.pods_by_core(report)
        latest.update(samples.series(report, pods))
    return 0
