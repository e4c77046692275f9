"""`neuron-monitor-cloudwatch.py`: send the monitor's stream to CloudWatch."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from localneuron.cli.command import run_command
from localneuron.cli.neuron_monitor import samples
from localneuron.cli.neuron_monitor.samples import Labels
from localneuron.errors import HostError
from localneuron.runtime_log import printable

_NAME = "neuron-monitor-cloudwatch.py"
_IN_A_REQUEST = 1000
_LEFT_OUT = frozenset({"instance_name", "subnet_id", "availability_zone", "region"})
_UNITS = {"bytes": "Bytes", "memory_usage": "Bytes", "seconds": "Seconds", "_total": "Count"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=_NAME, description="Send neuron-monitor's stream to CloudWatch.")
    parser.add_argument("-n", "--namespace", required=True)
    parser.add_argument("-r", "--region", required=True, help="AWS_ENDPOINT_URL names another server")
    args = parser.parse_args(argv)
    return run_command(lambda: _run(args))


def _datum(name: str, labels: Labels, value: float) -> dict[str, Any]:
    dimensions = [  # CloudWatch refuses a whole request for one character that is not printable ASCII.
        {"Name": key, "Value": printable(text).encode("ascii", "backslashreplace").decode()[:1024]}
        for key, text in labels
        if key not in _LEFT_OUT and text.strip()
    ]
    unit = next((unit for word, unit in _UNITS.items() if word in name), "None")
    return {"MetricName": name, "Dimensions": dimensions, "Value": value, "Unit": unit}


def _run(args: argparse.Namespace) -> int:
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        fix = "pip install 'localneuron[cloudwatch]'"
        raise HostError(f"{_NAME} needs boto3", cause="it is not installed", fix=fix) from None

    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # The instance is simulated, and has no role.
    try:
        client = boto3.client("cloudwatch", region_name=args.region)
        for report in samples.read_reports(_NAME):
            values = samples.series(report, {}).items()
            data = [_datum(*key, value) for key, value in values if not key[0].endswith("_info")]
            for start in range(0, len(data), _IN_A_REQUEST):
                client.put_metric_data(Namespace=args.namespace, MetricData=data[start:][:_IN_A_REQUEST])
    except (BotoCoreError, ClientError, ValueError) as error:  # The last is for a malformed endpoint.
        fix = "Check the credentials, the region, the endpoint and the namespace."
        raise HostError("Cannot send metrics to CloudWatch", cause=str(error), fix=fix) from None
    return 0
