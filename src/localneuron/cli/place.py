"""`localneuron place`: would Kubernetes put this pod on that instance type?"""

import argparse
import json
from dataclasses import asdict

from localneuron.cli.run import add_release_option, instance_names, under_release
from localneuron.errors import InputError
from localneuron.runtime_log import printable
from localneuron.settings.declare import index_ranges, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    request = parser.add_mutually_exclusive_group(required=True)
    request.add_argument("manifest", nargs="?", help="a YAML or JSON file of pods, deployments or jobs")
    request.add_argument("--devices", type=positive, help="a request for so many aws.amazon.com/neuron")
    request.add_argument("--cores", type=positive, help="or for so many aws.amazon.com/neuroncore")
    parser.add_argument(
        "--instance", action="append", metavar="TYPE", help="default: what the pod selects, else the current"
    )
    add_release_option(parser)
    parser.add_argument("--busy", type=index_ranges, default=(), help="other pods' devices, such as 0-3,8")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    """Return 0 if every pod can be placed on one of the instance types, and else 1."""
    from localneuron.analysis import kubernetes
    from localneuron.analysis.prices import instance_named

    if args.manifest is not None:
        pods = kubernetes.read_manifest(args.manifest)
    else:
        asked = {kubernetes.DEVICES: args.devices} if args.devices else {kubernetes.CORES: args.cores}
        pods = [kubernetes.Pod("The request", [kubernetes.Container("container", asked, {})], [])]
    verdicts, status = [], 0
    for pod in pods:
        found = []
        with under_release(args.release):
            names = instance_names(args.instance or pod.instance_types)
        for node in map(instance_named, names):
            if any(devices.stop > node.devices for devices in args.busy):
                raise InputError("Invalid --busy", cause=f"{node.name} has devices 0 to {node.devices - 1}")
            found.append(kubernetes.place(pod, node, {device for devices in args.busy for device in devices}))
        verdicts += found
        status |= all(verdict.reason for verdict in found)
    if args.json:
        print(json.dumps([{"is_placed": not v.reason, **asdict(v)} for v in verdicts], indent=2))
    else:
        print("\n".join(printable(line) for verdict in verdicts for line in kubernetes.describe(verdict)))
    return status
